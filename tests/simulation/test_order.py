"""The steps of a cohort, as the engines are given them."""

import numpy as np

from fewsync.engines.engine import Task
from fewsync.engines.examples import Batching, Examples
from fewsync.engines.order import Order
from fewsync.engines.randomness import forward_seed


class Sized(Examples):
    """An order depends only on the size and the batching."""

    def take(self, indices, seed):
        raise NotImplementedError


def task(size, batching, steps, seed):
    return Task(0, 1.0, Sized("client", size, batching), steps, seed, {})


def test_forward_seeds_are_those_of_each_step_alone():
    tasks = [task(7, Batching(3), steps, seed) for steps, seed in [(4, 0), (1, 2**64 - 1), (5, 9)]]
    alone = [forward_seed(each.seed, step) for each in tasks for step in range(each.steps)]
    seeds = Order(tasks).forward_seeds(slice(2, 9))
    assert seeds.dtype == np.uint64
    assert seeds.tolist() == alone[2:9]
