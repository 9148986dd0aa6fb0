"""The search that tunes every method: one setting at a time, a rung at a time."""

import math
from collections.abc import Callable, Mapping, Sequence


def search(
    loss_of: Callable[[dict], float], start: dict, ladders: Mapping[str, Sequence], trials: int
) -> dict:
    """The best of at most `trials` settings. Each climbs while that helps, or else descends."""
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

    improves(start)
    for name in start:
        ladder = ladders[name]
        rung = ladder.index(start[name])
        for direction in (ladder[rung + 1 :], ladder[:rung][::-1]):
            for value in direction:
                if not improves(best | {name: value}):
                    break
            if best[name] != start[name]:
                break
    return best
