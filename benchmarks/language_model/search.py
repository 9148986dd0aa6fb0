"""The search that tunes every method: one setting at a time, a rung at a time."""

import math
from collections.abc import Callable, Mapping, Sequence


def search(
    loss_of: Callable[[dict], float], start: dict, ladders: Mapping[str, Sequence], trials: int
) -> dict:
    """Returns the best of `trials` settings.

    Each setting in turn climbs its ladder while that helps, or else descends it. If trials are left
    after the last setting, the search goes round again. Once no neighbour of the best is untried,
    it takes longer strides, so that a method with few settings uses all its trials too.
    """
    tried: list[dict] = []
    best, lowest = start, math.inf

    def improves(settings: dict) -> bool:
        nonlocal best, lowest
        if settings in tried or len(tried) == trials:
            return False
        tried.append(settings)
        if better := (loss := loss_of(settings)) < lowest:
            best, lowest = settings, loss
        return better

    def climb(name: str, stride: int) -> None:
        ladder, before = ladders[name], best
        rung = ladder.index(best[name])
        for direction in (ladder[rung::stride], ladder[rung::-stride]):
            for value in direction[1:]:
                if not improves(best | {name: value}):
                    break
            if best is not before:
                return

    improves(start)
    stride = 1
    while stride < max(len(ladders[name]) for name in start):
        before = best
        for name in start:
            climb(name, stride)
        stride = stride + 1 if best is before else 1
    return best
