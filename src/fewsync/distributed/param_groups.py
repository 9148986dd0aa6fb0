"""Converts the settings of parameter groups into rates for an algorithm's flat vector."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fewsync.algorithms.interface import Rate
from fewsync.rounds.weights import FlatWeights


def rates_and_decays(groups: Sequence[dict[str, Any]]) -> list[float]:
    """Returns the learning rates of all the groups, followed by their weight decays."""
    return [float(group.get(key) or 0) for key in ("lr", "weight_decay") for group in groups]


class GroupSetting:
    """Turns one setting's value in each group into a number if all agree, or else a flat vector."""

    def __init__(self, weights: FlatWeights) -> None:
        self._weights = weights
        self._positions = {parameter: i for i, parameter in enumerate(weights.parameters)}
        self._values: list[float] = []
        self._vector: Tensor | None = None

    def __call__(self, groups: Sequence[dict[str, Any]], by_group: Sequence[float]) -> Rate:
        values = [0.0] * len(self._positions)  # A parameter in no group stays where it is.
        for group, value in zip(groups, by_group, strict=True):
            for parameter in group["params"]:
                if parameter in self._positions:
                    values[self._positions[parameter]] = value
        if len(set(values)) == 1:
            return values[0]
        if self._vector is None:
            self._vector = self._weights.y.new_empty(self._weights.y.shape)
        if values != self._values:
            for view, value in zip(self._weights.layout.views(self._vector), values, strict=True):
                view.fill_(value)
            self._values = values
        return self._vector
