"""Run it as root with `python -m benchmarks.language_model TEXT`. Finished runs are kept."""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.language_model.methods import LADDERS, METHODS
from benchmarks.language_model.runs import Runs
from benchmarks.language_model.search import search

STEPS, TIMED_STEPS, TRIALS, FIRST_RATE = 1152, 192, 8, 0.006
TUNING_SEED, SEEDS = 0, (1, 2, 3)
FAST = "1gbit"
"""The link's rate changes no loss, so only the timed runs have a slow one."""


def tuned(runs: Runs, name: str) -> dict:
    method = METHODS[name]
    if method.tuned_as:
        return tuned(runs, method.tuned_as)
    lr = FIRST_RATE if method.baseline == name else tuned(runs, method.baseline)["lr"]

    def loss_of(settings: dict) -> float:
        run = {"method": name, "settings": settings, "seed": TUNING_SEED}
        return runs.result(run | {"steps": STEPS, "stage": "tuning"}, FAST)["loss"]

    return search(loss_of, method.start | {"lr": lr}, LADDERS, TRIALS)


def final(runs: Runs, name: str) -> list[dict]:
    run = {"method": name, "settings": tuned(runs, name), "steps": STEPS, "stage": "final"}
    return [runs.result(run | {"seed": seed}, FAST) for seed in SEEDS]


def loss_row(runs: Runs, name: str) -> list[str]:
    both = final(runs, METHODS[name].baseline), final(runs, name)
    (base_loss, loss), (base_bytes, nbytes) = (
        [fmean(run[key] for run in seeds) for seeds in both] for key in ("loss", "bytes")
    )
    each = [own["loss"] / base["loss"] - 1 for base, own in zip(*both, strict=True)]
    return [
        ", ".join(f"`{key}` {value:g}" for key, value in tuned(runs, name).items()),
        f"{loss:.3f}",
        f"{loss / base_loss - 1:+.1%} ({min(each):+.1%} to {max(each):+.1%})",
        f"{nbytes / 1e6:,.2f}",
        f"{base_bytes / nbytes:,.0f}",
    ]


def time_row(runs: Runs, name: str, link: str) -> list[str]:
    run = {"method": name, "settings": tuned(runs, name), "seed": TUNING_SEED}
    result = runs.result(run | {"steps": TIMED_STEPS, "stage": "tuning"}, link)
    shares = result.get("seconds_waiting", 0) / result["seconds"], result["coding"]
    milliseconds = 1000 * result["seconds"] / TIMED_STEPS
    return [f"{milliseconds:.1f}", *(f"{share:.1%}" if share else "" for share in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--time-on", metavar="RATE", help="time them on a link such as 100mbit")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    link = arguments.time_on
    columns = ["tuned", "loss", "over DDP's", "MB", "times fewer"]
    columns = ["ms a step", "in syncs", "coding"] if link else columns
    print("| method |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    with Runs(arguments.text, arguments.out / "runs.jsonl") as runs:
        for name in arguments.methods:
            row = time_row(runs, name, link) if link else loss_row(runs, name)
            print("|", " | ".join([name, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
