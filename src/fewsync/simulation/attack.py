"""What hostile clients do in a simulation: train on flipped labels, or forge their change."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fewsync.adapters.batch import Batch
from fewsync.adapters.examples import Examples, TensorExamples
from fewsync.adapters.labels import Classification
from fewsync.algorithms.interface import Round
from fewsync.core.errors import InputError
from fewsync.core.state import under
from fewsync.robust.attacks import Attack, Forgery, LabelFlip
from fewsync.rounds.aggregate import Update
from fewsync.rounds.client import stand_in_update
from fewsync.rounds.server import Server


def check_attack(attack: Attack, clients: int, classification: Classification | None) -> None:
    """Raises `InputError` if the attack does not fit the run's clients or targets."""
    if attack.clients and attack.clients[-1] >= clients:
        raise InputError(
            f"The attack names client {attack.clients[-1]}, but the clients are 0 to {clients - 1}."
        )
    if attack.sees_others and len(attack.clients) == clients:
        raise InputError(f"{type(attack).__name__} needs at least one honest client.")
    if isinstance(attack, LabelFlip) and classification is None:
        raise InputError("LabelFlip needs class labels as the targets, under cross-entropy.")


def with_flipped_labels(examples: Examples, classification: Classification) -> Examples:
    """Returns `examples` with each label y changed to classes − 1 − y, except ignored labels."""

    def flip(batch: Batch) -> Batch:
        *inputs, labels = batch.tensors
        flipped = labels.where(
            labels == classification.ignored, classification.classes - 1 - labels
        )
        return batch.holding([*inputs, flipped])

    if not isinstance(examples, TensorExamples):
        return _Altered(examples, flip)
    flipped = copy.copy(examples)
    flipped.whole = flip(examples.whole)
    return flipped


class _Altered(Examples):
    def __init__(self, examples: Examples, alter: Callable[[Batch], Batch]) -> None:
        super().__init__(examples.name, examples.size, examples.batching)
        self._examples, self._alter = examples, alter

    def take(self, indices: Tensor, seed: int) -> Batch:
        return self._alter(self._examples.take(indices, seed))


class Forger:
    """Applies an attack that replaces what the hostile clients upload."""

    def __init__(self, attack: Forgery, server: Server) -> None:
        self._attack, self._hostile = attack, frozenset(attack.clients)
        self._entry = f"upload/{_change_in_upload(server)}"

    def forge(self, updates: Sequence[Update], clients: Sequence[int]) -> None:
        """Replaces the change in each hostile client's update.

        `clients` gives each one's sender.
        """
        sides: tuple[list[Update], list[Update]] = [], []
        for update, client in zip(updates, clients, strict=True):
            if self._entry in update:
                sides[client in self._hostile].append(update)
        honest, own = ([update[self._entry] for update in side] for side in sides)
        if own and (honest or not self._attack.sees_others):
            for update, change in zip(sides[True], self._attack.forge(own, honest), strict=True):
                update[self._entry] = change


def _change_in_upload(server: Server) -> str:
    """Returns the name of the upload's entry that holds the parameters' change or gradient.

    This is "delta" if there is one, and otherwise the one entry that flips sign with the gradient.
    """
    round = Round(2, lr=1.0, layout=server.layout)
    up, down = (
        under("upload", stand_in_update(server.algorithm, server.broadcast(round), round, g))
        for g in (1, -1)
    )
    odd = [name for name in up if up[name].any() and torch.allclose(up[name], -down[name], 1e-2)]
    if "delta" not in up and len(odd) != 1:
        raise InputError(
            f"The attack cannot tell which of the upload's entries {list(up)} is the parameters' "
            'change. Call that one "delta".'
        )
    return "delta" if "delta" in up else odd[0]
