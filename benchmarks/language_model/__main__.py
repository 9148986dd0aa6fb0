"""Tunes each method equally, and prints one table: `python -m benchmarks.language_model TEXT`.

Run it as root. Finished runs are kept, so the same command resumes.

- Every method gets the same number of full-length trials, on one seed. They are scored on the
  validation text, and no method starts from another's result.
- The best settings then train on other seeds, and only those runs see the test text. A loss is
  compared with another method's on the same seeds, and the brackets give the range over the seeds.
- "MB" is what the network interface counts in both directions, including headers.
- "Waiting" is the share of the time spent in syncs, in a shorter run on a link of 10 Mbit/s, with
  each step stretched to 40 ms. "Hidden" is the share of the reference's waiting that overlap saves.

The ranks are real, since `simulate` has no overlap and cannot change the rate within a round.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.language_model.methods import BASELINE, LADDERS, METHODS
from benchmarks.language_model.runs import Runs
from benchmarks.language_model.search import search

TUNING_SEED = 0
COLUMNS = (
    "method",
    "tuned settings",
    "test loss",
    f"above {BASELINE}",
    "above its reference",
    "MB",
    "times fewer bytes",
    "waiting",
    "hidden",
)


@dataclass
class Experiment:
    runs: Runs
    steps: int
    trials: int
    seeds: int

    def result(self, name: str, stage: str, tuned: dict, seed: int, steps: int) -> dict:
        settings = METHODS[name].fixed | tuned
        return self.runs.result(method=name, stage=stage, settings=settings, seed=seed, steps=steps)

    def tuned(self, name: str) -> dict:
        def loss_of(settings: dict) -> float:
            return self.result(name, "tuning", settings, TUNING_SEED, self.steps)["loss"]

        return search(loss_of, METHODS[name].start, LADDERS, self.trials)

    def final(self, name: str, figure: str) -> list[float]:
        tuned, seeds = self.tuned(name), range(TUNING_SEED + 1, TUNING_SEED + 1 + self.seeds)
        return [self.result(name, "final", tuned, seed, self.steps)[figure] for seed in seeds]

    def timed(self, name: str) -> dict:
        # The tuned settings change no message's size, so they change no waiting.
        return self.result(name, "timed", METHODS[name].start, TUNING_SEED, self.steps // 4)

    def rise(self, name: str, reference: str) -> str:
        own, other = self.final(name, "loss"), self.final(reference, "loss")
        each = [a / b - 1 for a, b in zip(own, other, strict=True)]
        return f"{fmean(own) / fmean(other) - 1:+.1%} ({min(each):+.1%} to {max(each):+.1%})"

    def waiting(self, name: str) -> list[str]:
        """Returns the cells for the time spent waiting, and for the share of it that is hidden."""
        method = METHODS[name]
        if "sync_every" not in method.fixed:
            return ["", ""]
        own = self.timed(name)
        blocking = self.timed(method.reference) if "overlap" in method.fixed else own
        if own["too_slow"] or blocking["too_slow"]:
            return ["machine too busy", ""]
        share = f"{own['waiting'] / own['seconds']:.1%}"
        if blocking is own or not blocking["waiting"]:
            return [share, ""]
        return [share, f"{1 - own['waiting'] / blocking['waiting']:.0%}"]

    def row(self, name: str) -> list[str]:
        method, nbytes = METHODS[name], fmean(self.final(name, "bytes"))
        reference = method.reference
        return [
            name,
            ", ".join(f"`{key}` {value:g}" for key, value in self.tuned(name).items()),
            f"{fmean(self.final(name, 'loss')):.3f}",
            self.rise(name, BASELINE) if name != BASELINE else "",
            f"{self.rise(name, reference)} above {reference}" if reference else "",
            f"{nbytes / 1e6:,.2f}",
            f"{fmean(self.final(BASELINE, 'bytes')) / nbytes:,.0f}",
            *self.waiting(name),
        ]


def print_row(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, default=1152, help="the length of every run")
    parser.add_argument("--trials", type=int, default=6, help="the trials that tune each method")
    parser.add_argument("--seeds", type=int, default=3, help="the final runs of each method")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    arguments = parser.parse_args()
    print_row(COLUMNS)
    print_row(["---"] * 2 + ["--:"] * (len(COLUMNS) - 2))
    with Runs(arguments.text, arguments.out) as runs:
        experiment = Experiment(runs, arguments.steps, arguments.trials, arguments.seeds)
        for name in arguments.methods:
            print_row(experiment.row(name))


if __name__ == "__main__":
    main()
