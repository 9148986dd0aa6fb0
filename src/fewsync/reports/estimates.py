"""Computes statistics over seeds: a method's mean, and its paired difference from another."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, stdev

from scipy.special import stdtrit

from fewsync.reports.measures import Reading, RunMeasure, State
from fewsync.reports.methods import Method
from fewsync.reports.tables import Cell, Tone

_CONFIDENCE = 0.95


def _values(readings: Sequence[Reading], state: State) -> list[float]:
    return [reading.value for reading in readings if reading.state is state]


def shown(value: float, digits: str) -> str:
    return format(value, digits).removesuffix(".0").removesuffix(".")


def summarise(method: Method, measure: RunMeasure) -> Cell:
    """Returns a cell with the mean ± sd over seeds. The cell says so if it leaves out any seed."""
    readings = [measure.read(run) for run in method.runs]
    exact, bounds = _values(readings, State.EXACT), _values(readings, State.CENSORED)
    counts = Counter(reading.state for reading in readings)
    others = {state: f"{count} {state}" for state, count in counts.items()}
    share = f"{len(exact)} of {len(readings)}"
    if bounds and not exact:
        del others[State.CENSORED]
        return Cell(f"{min(bounds):.0f}+", ", ".join(others.values()), Tone.FAINT)
    if exact and measure.counts_rounds and (bounds or counts[State.DIVERGED]):
        # Averaging only the seeds that reached the target would favour the method, so give a lower
        # bound on the mean of all seeds.
        longest = max(run.history.rounds for run in method.runs)
        bound = fmean([*exact, *bounds, *[longest] * counts[State.DIVERGED]])
        return Cell(f"at least {math.floor(bound)}", f"{share} reached", Tone.CAUTION)

    values = exact or _values(readings, State.PARTIAL)
    if not values:
        tone = Tone.BAD if counts[State.DIVERGED] else Tone.FAINT
        return Cell(", ".join(others.values() if len(others) > 1 else others), tone=tone)
    numbers = {"mean": fmean(values), "n": len(values)}
    text = shown(numbers["mean"], measure.digits)
    if len(values) > 1:
        numbers["sd"] = stdev(values)
        text += f" ± {shown(numbers['sd'], measure.digits.replace('4g', '2g'))}"
    if len(exact) == len(readings):
        return Cell(text, numbers=numbers)
    note = f"{len(values)} of {len(readings)} seeds" if len(values) < len(readings) else ""
    return Cell(text, note if exact else f"{note} so far".strip(), Tone.CAUTION, numbers)


class Conclusion(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    NOISE = "within noise"
    SAME = "equal gaps: no interval"
    ONE_SEED = "one seed: cannot tell"
    NONE = "no verdict"
    NOT_APPLICABLE = "n/a"


@dataclass(frozen=True)
class Gap:
    """The difference between a method's value and a baseline's, seed by seed."""

    conclusion: Conclusion
    differences: Sequence[float] = ()
    interval: tuple[float, float] | None = None
    reason: str = ""
    """Why there is no conclusion."""

    @property
    def mean(self) -> float:
        return fmean(self.differences)


def paired_gap(method: Method, baseline: Method, measure: RunMeasure) -> Gap:
    """Returns `method` minus `baseline`, over the pairs of runs that have the same seed."""
    if measure.counts_rounds and (method.is_reference or baseline.is_reference):
        return Gap(Conclusion.NOT_APPLICABLE)
    theirs = {run.seed: measure.read(run) for run in baseline.runs}
    pairs = [(measure.read(run), theirs[run.seed]) for run in method.runs if run.seed in theirs]
    if not pairs:
        return Gap(Conclusion.NONE, reason="no seed in common")
    # Dropping these pairs would keep only the seeds that went well, so give no verdict.
    if count := sum(State.DIVERGED in (a.state, b.state) for a, b in pairs):
        return Gap(
            Conclusion.NONE,
            reason=f"diverged, or had no finite score, in {count} of {len(pairs)} pairs",
        )
    if any(State.CENSORED in (a.state, b.state) for a, b in pairs):
        ours, other = (len(_values(side, State.EXACT)) for side in zip(*pairs, strict=True))
        reason = f"{ours} reached, baseline {other}" if ours or other else "neither reached"
        return Gap(Conclusion.NONE, reason=reason)
    differences = [a.value - b.value for a, b in pairs if a.state is b.state is State.EXACT]
    if not differences:
        state = next(reading.state for reading in pairs[0] if reading.state is not State.EXACT)
        return Gap(Conclusion.NONE, reason="unfinished" if state is State.PARTIAL else state)
    return judged(differences, measure.sign)


def judged(differences: Sequence[float], sign: int) -> Gap:
    """Returns Student's t interval for the mean difference, with a verdict on whether it is noise.

    `sign` is 1 if a positive difference is better, and -1 if it is worse.
    """
    count, mean = len(differences), fmean(differences)
    if count == 1:
        return Gap(Conclusion.ONE_SEED, differences)
    spread = stdev(differences)
    # Counts tie by chance, and an interval of no width would then claim certainty.
    if spread <= 1e-9 * abs(mean):
        return Gap(Conclusion.SAME, differences)
    half = float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2)) * spread / math.sqrt(count)
    clear = Conclusion.BETTER if sign * mean > 0 else Conclusion.WORSE
    return Gap(
        clear if abs(mean) > half else Conclusion.NOISE, differences, (mean - half, mean + half)
    )
