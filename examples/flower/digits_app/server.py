"""The server: it evaluates and saves after every round."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

import fewsync.flower
from digits_app.task import make_algorithm, make_model

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, model = context.run_config, make_model()
    strategy = fewsync.flower.Strategy(
        make_algorithm(config), model, min_available_nodes=int(config["sites"]), fraction_evaluate=0
    )
    checkpoint = str(config["checkpoint"])
    resumes = checkpoint and Path(checkpoint).exists()
    arrays = strategy.load(checkpoint) if resumes else ArrayRecord(model.state_dict())
    inputs, targets = fewsync.data.load("digits").test

    def after_round(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        if checkpoint:
            strategy.save(checkpoint)
        model.load_state_dict(arrays.to_torch_state_dict())
        with torch.no_grad():
            correct = model.eval()(inputs).argmax(1) == targets
        return MetricRecord({"accuracy": correct.float().mean().item()})

    rounds_left = int(config["rounds"]) - strategy.rounds_done
    strategy.start(grid, arrays, num_rounds=rounds_left, evaluate_fn=after_round)
