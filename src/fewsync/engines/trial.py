"""Checks that a faster engine agrees with `loop`, on the user's own algorithm and batches.

A trace cannot see Python, so it may freeze a value that should vary, and a kernel may be wrong. No
list of forbidden constructs rules out either fault, but a comparison with the plain loop reveals
both.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fewsync.adapters.examples import TensorExamples
from fewsync.core.errors import InputError
from fewsync.core.seeding import preserved_generators
from fewsync.core.state import State, prefixed
from fewsync.core.torch_internals import pytree
from fewsync.engines.accumulator import Accumulator, Stat
from fewsync.engines.engine import Engine, Sent, Task
from fewsync.engines.heap import return_freed_memory
from fewsync.engines.loop import LoopEngine
from fewsync.engines.order import Order
from fewsync.engines.trace import Unsupported

_STEPS, _STEPS_OF_A_HUGE_MODEL = (3, 3, 3), (2, 1)
"""The most steps that each client takes in a check."""
CHECKED_CLIENTS, _HUGE_BYTES, _ATTEMPTS = len(_STEPS), 16 << 20, 3
_TOLERANCES = {torch.float32: 5e-4, torch.float64: 1e-8}
_NUDGE_ULPS, _ROUNDING_FACTOR = 32, 4
"""The sizes that decide how much of a difference counts as rounding.

The loop runs again from weights that are moved by `_NUDGE_ULPS` units in the last place. The move
must exceed any kernel's rounding error, so that at least as many ReLUs change sides. An engine may
then differ from the loop by `_ROUNDING_FACTOR` times the change that the move caused.
"""


class Mismatch(Unsupported):
    """Raised if an engine's results differ from those of the `loop` engine."""


def check_engine(engine: Engine, tasks: Sequence[Task], sent: Sent) -> None:
    """Takes the first steps of `tasks` on `engine` and on the loop, and compares all they return.

    Raises:
        Mismatch: If they differ by more than rounding explains.
    """
    if not engine.needs_checks:
        return
    x = sent.broadcast.x
    limits = _STEPS_OF_A_HUGE_MODEL if x.nbytes >= _HUGE_BYTES else _STEPS
    tasks = tasks[: len(limits)]
    tasks = [
        task._replace(row=row, weight=1 / len(tasks), steps=min(task.steps, limits[row]))
        for row, task in enumerate(tasks)
    ]
    engine.job.cancelled.clear()
    _release(engine, x)
    with preserved_generators(x.device), _full_precision() if x.is_cuda else nullcontext():
        try:
            _compare(engine, tasks, sent)
        except Unsupported:
            raise
        except Exception:  # Training will report a client's bad data, if it ever gets there.
            if not (tasks := [task for task in tasks if _trains(engine, task, sent)]):
                raise
            _compare(engine, [task._replace(row=row) for row, task in enumerate(tasks)], sent)
    engine.prepare(*sent)  # The engine then no longer holds the check's weights.
    return_freed_memory(x.nbytes)


def _trains(engine: Engine, task: Task, sent: Sent) -> bool:
    """Returns whether the loop engine can train `task` without an error."""
    loop = LoopEngine(engine.job)
    with suppress(Exception):
        return bool(_outcome(loop, loop, [task._replace(row=0)], sent))
    return False


def _compare(engine: Engine, tasks: list[Task], sent: Sent) -> None:
    # Now and then, rounding puts a unit on the other side of a ReLU. A fault shows every time.
    if not any(_agrees(engine, tasks, sent, seed) for seed in range(_ATTEMPTS)):
        raise Mismatch("its numbers differ from the plain loop's")
    # Tracing is the costly part, so later checks take one pair of batches.
    _check_traces(engine, tasks, len(tasks) if sent.round.number == 1 else 1)


def _check_traces(engine: Engine, tasks: Sequence[Task], pairs: int) -> None:
    """Raises `Mismatch` unless batches of two different clients give the same trace."""
    job = engine.job
    if (graphs := engine.graphs) is None or graphs.replica.python_state.is_stock:
        return
    order = Order(tasks)
    for row, task in enumerate(tasks[:pairs]):
        indices, other = order.indices(row, 0), (row - 1) % len(tasks)
        others = order.indices(other, tasks[other].steps - 1)
        examples = tasks[other].examples
        if not (isinstance(examples, TensorExamples) and examples.is_one_graph):
            others = others[-1 - torch.arange(len(indices)) % len(others)]
        batches = (
            each.load(rows, 0, job.augment, job.device(0))
            for each, rows in ((task, indices), (tasks[other], others))
        )
        if not graphs.trace_alike(*batches):
            raise Mismatch("a batch's values pass through Python, as in a list of tensors")


def _agrees(engine: Engine, tasks: list[Task], sent: Sent, seed: int) -> bool:
    """Returns whether `engine` matches the loop up to rounding, from perturbed weights."""
    loop, start = LoopEngine(engine.job), sent.broadcast

    def outcome(each: Engine, x: Tensor) -> State:
        return _outcome(each, loop, tasks, Sent(start._replace(x=x), sent.round))

    # The noise exposes gradients that an initialisation with zeros would hide.
    x = _noise(start.x, seed).mul_(0.01).add_(start.x)
    expected, found = outcome(loop, x), outcome(engine, x)
    if found.keys() != expected.keys():
        return False
    excess = {
        name: torch.dist(found[name], right) - _allowed(name, right, x, start.buffers)
        for name, right in expected.items()
    }
    # Adam, signs and quantisation magnify rounding, and the loop's own sums may be imprecise.
    # To learn how much of that there is, the loop runs again in ways that change only its rounding.
    others = _rounded_otherwise(loop, tasks, Sent(start._replace(x=x), sent.round), seed)
    while excess := {name: value for name, value in excess.items() if not value <= 0}:
        if (other := next(others, None)) is None:
            return False
        for name in excess.keys() & other.keys():
            excess[name] -= _ROUNDING_FACTOR * torch.dist(other[name].to(x), expected[name])
    return True


def _rounded_otherwise(
    loop: LoopEngine, tasks: list[Task], sent: Sent, seed: int
) -> Iterator[State]:
    """Yields the loop's outcome from weights with other last bits, and then in float64."""
    job, (start, round) = loop.job, sent
    step = _NUDGE_ULPS * torch.finfo(start.x.dtype).eps
    step = torch.finfo(torch.bfloat16).eps / 2 if job.template.autocast else step
    nudged = _noise(start.x, seed + _ATTEMPTS).mul_(step).add_(1).mul_(start.x)
    yield _outcome(loop, loop, tasks, Sent(start._replace(x=nudged), round))

    template = replace(job.template, dtype=torch.float64, frozen={})
    exact = LoopEngine(replace(job, template=template))
    wide = partial(pytree.tree_map_only, Tensor, _widened)
    tasks = [task._replace(kept=wide(task.kept), facts=wide(task.facts)) for task in tasks]
    with suppress(RuntimeError, InputError):  # The user's code may be tied to float32.
        yield _outcome(exact, exact, tasks, Sent(wide(start), round))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _noise(like: Tensor, seed: int) -> Tensor:
    noise = torch.randn(9973, generator=torch.Generator().manual_seed(seed)).to(like)
    return noise.repeat(-(-len(like) // len(noise)))[: len(like)]


def _allowed(name: str, right: Tensor, x: Tensor, buffers: State) -> Tensor:
    """Returns how far the outcome's entry `name` may be from its expected value, `right`."""
    norm, before = torch.linalg.vector_norm, buffers.get(name.partition("buffer/")[2], x)
    size = norm(right)
    if right.shape == x.shape:  # The entry may be whole weights, of which only the change matters.
        size = size.minimum(torch.dist(right, x))
    # A change is the difference of two rounded values.
    rounded = norm(before.nan_to_num(0, 0, 0)) if before.is_floating_point() else 0
    allowed: Tensor = _TOLERANCES[x.dtype] * size + 8 * torch.finfo(x.dtype).eps * rounded
    return allowed


def _release(engine: Engine, x: Tensor) -> None:
    """Frees the engine's working memory if the model is huge, so that two engines never both hold
    it."""
    if x.nbytes >= _HUGE_BYTES:
        engine.release()
        return_freed_memory(x.nbytes)


def _sequentially(work: Callable[[int, Any], None], items: Sequence[Any], _: object) -> None:
    for item in items:
        work(0, item)


def _outcome(engine: Engine, loop: LoopEngine, tasks: list[Task], sent: Sent) -> State:
    """Trains `tasks`, and returns the sums, the losses and each client's kept state.

    Values that are not finite are replaced by zero.
    """
    x = sent.broadcast.x
    accumulator = Accumulator(len(tasks), x.device)
    engine.prepare(*sent)
    engine.train(tasks, sent, [accumulator], _sequentially)
    if engine is not loop:
        loop.train_failed(tasks, sent, [accumulator], _sequentially)
    _release(engine, x)
    counted = accumulator.stats[:, Stat.WEIGHT] > 0
    outcome = accumulator.total.tensors()
    outcome["loss"] = accumulator.stats[:, Stat.LOSS].where(counted, 0)
    for row in accumulator.kept.keys() & counted.nonzero().flatten().tolist():
        outcome |= prefixed(str(row), accumulator.kept[row])
    return {name: value.to(x).nan_to_num_(0, 0, 0) for name, value in outcome.items()}


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turns TF32 off, so that a GPU is held to the same tolerance as a CPU.

    torch has an older and a newer set of switches, and reading an older one fails while the two
    disagree. Setting an older one sets both, so those are used unless the user has mixed them.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    newer: tuple[Any, ...] = (matmul, cudnn.conv, cudnn.rnn) if hasattr(cudnn, "conv") else ()
    with ExitStack() as restore:
        for part in newer:
            restore.callback(setattr, part, "fp32_precision", part.fp32_precision)
        try:
            products, convolutions = torch.get_float32_matmul_precision(), cudnn.allow_tf32
        except RuntimeError:
            for part in newer:
                part.fp32_precision = "ieee"
        else:
            restore.callback(torch.set_float32_matmul_precision, products)
            restore.callback(setattr, cudnn, "allow_tf32", convolutions)
            torch.set_float32_matmul_precision("highest")
            cudnn.allow_tf32 = False
        yield
