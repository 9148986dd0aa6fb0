"""What overlap costs in loss: `python -m benchmarks.language_model.overlap TEXT`, as root.

A sync that holds ranks up for 40% of the time lasts two thirds of a round, so three quarters of a
round overlap it. Each method keeps its settings, and finished runs are kept.
"""

import argparse
from pathlib import Path

from benchmarks.language_model.runs import Runs

ADAM, DILOCO = "Local Adam, int8, every 24", "DiLoCo, every 32"
ROWS = [
    (ADAM, {"server_lr": 1.0, "lr": 0.004, "every": 4}, 3),
    ("SparseLoCo, retain", {"server_lr": 1.0, "retain": 0.75, "lr": 0.006}, 6),
    (ADAM, {"server_lr": 1.0, "lr": 0.006}, 18),
    (DILOCO, {"server_lr": 1.0, "momentum": 0.5, "lr": 0.004}, 24),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with Runs(arguments.text, arguments.out / "runs.jsonl") as runs:

        def result(method: str, settings: dict) -> dict:
            run = {"method": method, "settings": settings, "seed": 0, "steps": 1152}
            return runs.result(run | {"stage": "tuning"}, "1gbit")

        for method, settings, overlap in ROWS:
            before, after = (
                result(method, settings | m)["loss"] for m in ({}, {"overlap": overlap})
            )
            print(
                f"{method} {settings}: {before:.3f}, and {after / before - 1:+.1%} with {overlap=}"
            )


if __name__ == "__main__":
    main()
