"""The steps of a cohort, as the engines are given them."""

import itertools

import numpy as np

from fewsync.adapters.examples import Batching, Examples
from fewsync.adapters.randomness import forward_seed
from fewsync.core.seeding import Purpose, scramble
from fewsync.engines.engine import Task
from fewsync.engines.order import Order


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


def shuffled(each):
    """A task's examples, a pass at a time, as a stable sort of their hashes gives them."""
    examples, stream = each.examples, scramble(each.seed ^ Purpose.SHUFFLE)
    is_shuffled = examples.batching.shuffle and examples.batch_size < examples.size
    for start in itertools.count(0, examples.size):
        counters = np.arange(start, start + examples.size, dtype=np.uint64) + np.uint64(stream)
        yield np.argsort((scramble(counters) >> 28) * is_shuffled, kind="stable")


def assert_ordered_as_if_alone(tasks):
    order = Order(tasks)
    for row, each in enumerate(tasks):
        width, per_pass = each.examples.batch_size, each.examples.batches
        batches = (
            indices[n * width :][:width] for indices in shuffled(each) for n in range(per_pass)
        )
        for step, expected in zip(range(each.steps), batches, strict=False):
            assert np.array_equal(order.indices(row, step), expected)


def test_each_task_is_shuffled_as_if_it_were_alone():
    cuts = [Batching(4), Batching(4, drop_last=True), Batching(4, shuffle=False), Batching()]
    forms = itertools.product((4, 9, 64, 65), cuts, (1, 37))
    tasks = [task(*form, seed=scramble(seed)) for seed, form in enumerate(forms)]
    assert_ordered_as_if_alone([task(1, Batching(), 3, 0), *tasks])


def test_more_passes_than_one_sort_can_tell_apart_keep_their_places():
    # Beside an index of 20 bits, a key has room for 256 passes. So many hashes also have ties.
    small, large = task(5, Batching(2), 900, 1), task(600_000, Batching(400_000), 2, 2)
    assert_ordered_as_if_alone([small, large, small._replace(seed=3)])
