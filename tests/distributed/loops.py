"""Training loops as users write them."""

import torch.nn.functional as F

from fewsync.distributed.checkpoints import unpacked
from tests.support import make_clients

DATA = make_clients([6, 7, 8, 9])


def training_in(state_dict):
    """The driver's part of an optimizer's state dict."""
    return unpacked(state_dict).states[0]["own"]["training"]


def train(model, optimizer, data, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return model


def train_with_closure(model, optimizer, data, steps):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data[0]), data[1])
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]
