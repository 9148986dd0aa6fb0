"""Draws one sample of training data for all the runs that share a data set."""

import numpy as np
import torch

from fewsync.core.errors import InputError
from fewsync.core.seeding import generator
from fewsync.core.storage import checksum
from fewsync.data import Splits
from fewsync.experiments.config import RunConfig
from fewsync.experiments.problem import (
    OF_OWN_DATA,
    Pair,
    client_test_rows,
    load_data,
    validation_rows,
)
from fewsync.geometry.objective import Stream

_SOURCE = {"dataset", "data", "max_clients", *OF_OWN_DATA}


class Pool:
    """The examples of a data set that none of its runs held out."""

    def __init__(self, splits: Splits, number: int) -> None:
        self.splits, self.number = splits, number
        self._trained = np.ones(len(splits.train[1]), dtype=bool)

    def add(self, config: RunConfig) -> None:
        """Removes from the pool the examples that the run with `config` held out."""
        self._trained[validation_rows(config, self.splits)] = False
        self._trained[client_test_rows(config, self.splits)] = False

    def sample(self, size: int, seed: int) -> Pair:
        if not self._trained.any():
            raise InputError("No example was in every run's training data. Give fewer runs.")
        shuffled = generator(seed, Stream.SAMPLE).permutation(len(self._trained))
        rows = torch.from_numpy(shuffled[self._trained[shuffled]][:size])
        inputs, targets = self.splits.train
        return inputs[rows], targets[rows]


class Pools:
    """Keeps a `Pool` for each data set, so that each data set is read only once."""

    def __init__(self) -> None:
        self._by_source: dict[str, Pool] = {}
        self._by_contents: dict[int, Pool] = {}

    def add(self, config: RunConfig) -> Pool:
        """Adds a run to the pool of its data set, and returns that pool."""
        source = config.model_dump_json(include=_SOURCE)
        if source not in self._by_source:
            splits = load_data(config)
            # Copies of a data set at different paths share one pool.
            self._by_source[source] = self._by_contents.setdefault(
                checksum(splits.train), Pool(splits, len(self._by_contents) + 1)
            )
        pool = self._by_source[source]
        pool.add(config)
        return pool
