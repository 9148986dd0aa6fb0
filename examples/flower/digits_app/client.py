"""One site."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader, TensorDataset

import fewsync.flower
from digits_app.task import load_sites, make_algorithm, make_model

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config = context.run_config
    data = TensorDataset(*load_sites(int(config["sites"]))[int(context.node_config["site"])])
    return fewsync.flower.train(
        message,
        context,
        make_algorithm(config),
        make_model(),
        DataLoader(data, batch_size=int(config["batch-size"]), shuffle=True),
        examples=len(data),
        local_epochs=int(config["local-epochs"]),
    )
