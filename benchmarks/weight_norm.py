"""Why do FedAdamom's weights grow larger than FedAvg's?

This trains the MLP on Fashion-MNIST under FedAvg, FedAdamom and three changes to it. For each seed
it prints the accuracy, the weights' norm, and the share of their square that is in dead units.
"""

import argparse
from dataclasses import dataclass

import torch

import fewsync
from fewsync import rules


@dataclass(frozen=True, kw_only=True)
class NoCoasting(rules.Adamom):
    """A coordinate that no client changed loses its momentum."""

    def update(self, g, state):
        state["m"].masked_fill_(g == 0, 0)
        return super().update(g, state)


SHARED = {"lr": 0.32, "clip_norm": 10}
METHODS = {
    "FedAvg": fewsync.FedAvg(**SHARED),
    "FedAdamom": fewsync.FedAdamom(**SHARED),
    "no momentum where the update is 0": fewsync.Composed(server=NoCoasting(), **SHARED),
    "eps=0.1": fewsync.FedAdamom(eps=0.1, **SHARED),
    "weight_decay=0.001": fewsync.FedAdamom(weight_decay=0.001, **SHARED),
}


def squared_norm_of_dead_units(model, inputs):
    """Of the weights into and out of hidden units that fire on under 1% of the examples."""
    layers = [part for part in model.modules() if isinstance(part, torch.nn.Linear)]
    total, activity = 0.0, inputs.flatten(1)
    was_dead = torch.zeros(activity.shape[1], dtype=torch.bool)
    for layer in layers:
        activity = layer(activity).relu()
        is_dead = ((activity > 0).float().mean(0) < 0.01) & (layer is not layers[-1])
        total += layer.weight[is_dead[:, None] | was_dead].square().sum()
        total += layer.bias[is_dead].square().sum()
        was_dead = is_dead
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Fashion-MNIST's folder. Else it is downloaded.")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    fashion = fewsync.data.load("fashion-mnist", arguments.data)
    for name, algorithm in METHODS.items():
        for seed in range(arguments.seeds):
            parts = fewsync.data.dirichlet(fashion.train[1], 100, 0.3, seed=seed)
            torch.manual_seed(seed)
            result = fewsync.simulate(
                fewsync.models.build("mlp", fashion.train[0].shape[1:], 10),
                fewsync.data.split(fashion.train, parts),
                algorithm,
                rounds=200,
                clients_per_round=5,
                lr_decay=0.998,
                test=fashion.test,
                eval_every=200,
                seed=seed,
            )
            with torch.no_grad():
                square = sum(p.square().sum() for p in result.model.parameters())
                dead = squared_norm_of_dead_units(result.model, fashion.train[0][:5000]) / square
            accuracy = result.history[-1]["test_accuracy"]
            print(f"{name}, seed {seed}: {accuracy:.1%}, norm {square.sqrt():.1f}, dead {dead:.0%}")


if __name__ == "__main__":
    main()
