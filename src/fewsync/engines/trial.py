"""A shortcut's second guard: on a few of the user's examples, it must give `loop`'s numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from fewsync.algorithms.interface import Round
from fewsync.algorithms.minibatch import MinibatchSGD
from fewsync.algorithms.server_optimizers import FedAvg
from fewsync.core.state import State
from fewsync.engines.engine import Engine, Job, Sent, Task
from fewsync.engines.examples import Examples
from fewsync.engines.heap import return_freed_memory
from fewsync.engines.loop import LoopEngine
from fewsync.engines.tally import Stat, Tally
from fewsync.engines.trace import NoShortcut
from fewsync.rounds.server import Broadcast

_TOLERANCES = {torch.float32: 5e-4, torch.float64: 1e-8}
_ATTEMPTS = 3


def try_engine(
    build: Callable[[Job], Engine], job: Job, start: Broadcast, samples: Sequence[Examples]
) -> None:
    """Each of `samples` takes one step: a plain one, as rules such as Adam magnify rounding."""
    algorithm = FedAvg() if job.algorithm.only_descends else MinibatchSGD()
    template = replace(job.template, autocast=False)
    job = Job(template, algorithm, job.devices)
    tasks = [Task(row, row + 1, examples, 1, row, {}) for row, examples in enumerate(samples)]
    # Now and then, rounding puts a unit on the other side of a ReLU. A fault shows every time.
    for seed in range(_ATTEMPTS):
        # The noise opens the paths that a zero initialisation would hide.
        noise = torch.randn(9973, generator=torch.Generator().manual_seed(seed)).to(start.x) * 0.01
        x = noise.repeat(-(-len(start.x) // len(noise)))[: len(start.x)].add_(start.x)
        broadcast = Broadcast(x, start.buffers, {})
        with _full_precision() if x.is_cuda else nullcontext():
            expected, found = (
                _outcome(each(job), tasks, broadcast) for each in (LoopEngine, build)
            )
        if _agree(expected, found, broadcast):
            return
    raise NoShortcut("its numbers differ from the plain loop's")


def _agree(expected: State, found: State, start: Broadcast) -> bool:
    norm, dtype = torch.linalg.vector_norm, start.x.dtype
    for name, right in expected.items():
        # A change is the difference of two rounded values.
        before = start.buffers.get(name.removeprefix("buffer/"), start.x)
        size = norm(before.nan_to_num(0, 0, 0)) if before.is_floating_point() else 0
        allowed = _TOLERANCES[dtype] * norm(right) + 8 * torch.finfo(dtype).eps * size
        if not torch.dist(found[name], right) <= allowed:
            return False
    return True


def _in_turn(work: Callable[[int, Any], None], items: Sequence[Any], _: object) -> None:
    for item in items:
        work(0, item)


def _outcome(engine: Engine, tasks: list[Task], broadcast: Broadcast) -> State:
    tally, round = Tally(len(tasks), broadcast.x.device), Round(1, lr=1.0)
    engine.prepare(broadcast, round)
    return_freed_memory(broadcast.x.nbytes)
    engine.train(tasks, Sent(broadcast, round), [tally], _in_turn)
    counted = tally.stats[:, Stat.WEIGHT] > 0
    return tally.total.sums | {"loss": tally.stats[:, Stat.LOSS].where(counted, 0).nan_to_num()}


@contextmanager
def _full_precision() -> Iterator[None]:
    """Without TF32, a GPU is held to the same tolerance as a CPU."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    switches: list[tuple[object, str, object]]
    if hasattr(cudnn, "conv"):  # torch 2.9 and later
        switches = [(part, "fp32_precision", "ieee") for part in (matmul, cudnn.conv, cudnn.rnn)]
    else:
        switches = [(part, "allow_tf32", False) for part in (matmul, cudnn)]
    before = [getattr(part, name) for part, name, _ in switches]
    try:
        for part, name, value in switches:
            setattr(part, name, value)
        yield
    finally:
        for (part, name, _), value in zip(switches, before, strict=True):
            setattr(part, name, value)
