"""Dry runs of an algorithm, by which a driver learns about it without knowing which one it is."""

from collections.abc import Callable

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round
from fewsync.core.state import State


class FunctionGradient(Gradient):
    """A gradient that is given as a plain function."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def __call__(self, at: Tensor) -> Tensor:
        return self._function(at)


def blank_upload(algorithm: Algorithm, x: Tensor, received: State, round: Round) -> State:
    """Zeros in the shape of this round's upload, for a process that has nothing to add."""
    worker = algorithm.start(torch.empty_like(x), x, received, algorithm.init_memory(x), round)
    algorithm.step(worker, FunctionGradient(torch.zeros_like))
    return {name: torch.zeros_like(value) for name, value in algorithm.finish(worker).items()}


def steps_stacks(algorithm: Algorithm) -> bool:
    """Whether a stack of workers gets the results that they get one at a time.

    A user's rule that calls, say, ``g.norm()`` does not: it would mix the workers.
    """
    random = torch.Generator().manual_seed(0)
    x, *optima = torch.randn(3, 64, dtype=torch.float64, generator=random)
    optima[1] = optima[1] * 100
    state = algorithm.init_server(x)

    def upload(optimum: Tensor, round: Round) -> State:
        y = x.expand_as(optimum).contiguous().clone()
        received = algorithm.broadcast(state, round)
        worker = algorithm.start(y, x, received, algorithm.init_memory(y), round)
        for _ in range(algorithm.step_limit(round) or 2):
            algorithm.step(worker, FunctionGradient(lambda at: at - optimum))
        return algorithm.finish(worker)

    try:
        for number in (1, 2):
            round = Round(number, lr=0.01)
            alone = [upload(optimum, round) for optimum in optima]
            for name, value in upload(torch.stack(optima), round).items():
                expected = torch.stack([one[name] for one in alone])
                if value.shape != expected.shape or not torch.allclose(value, expected):
                    return False
            algorithm.apply(x, state, alone[0], round)
    except (RuntimeError, ValueError, TypeError, IndexError):
        return False
    return True
