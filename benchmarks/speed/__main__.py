"""Time fewsync against a plain PyTorch loop and its peers, and write a table and a chart."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.speed import arrays, chart, results, table
from benchmarks.speed.compare import compare
from benchmarks.speed.contenders import TITLES, line_up
from benchmarks.speed.results import Comparison
from benchmarks.speed.runners.job import Job
from benchmarks.speed.workloads import ON_A_CPU, WORKLOADS

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=ON_A_CPU,
        help="default: all that a CPU can do",
    )
    add("--contenders", nargs="+", choices=TITLES, default=list(TITLES), help="default: all")
    add("--all-variants", action="store_true", help="run each peer at all of its settings")
    add("--engines", action="store_true", help="also run fewsync with each engine forced")
    add("--passes", type=int, default=2, help="runs of each contender (default: %(default)s)")
    add("--rounds", type=int, help="rounds a run (default: the workload's own)")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="Fashion-MNIST's four .gz files (default: where Debian's package puts them)",
    )
    add("--text", type=Path, help="a text file for the LSTM (default: generated words)")
    add(
        "--cache",
        type=Path,
        default=USER_CACHE / "fewsync" / "speed",
        help="for the peers' environments and the arrays (default: %(default)s)",
    )
    add(
        "--out",
        type=Path,
        default="runs/speed",
        help="each workload that runs replaces its own results there (default: %(default)s)",
    )
    add("--resume", action="store_true", help="skip the workloads that are complete in --out")
    add("--redraw", action="store_true", help="run nothing; rewrite the table and the chart")

    options = parser.parse_args()
    if options.passes < 1:
        parser.error("--passes must be at least 1")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2, as round 1 is dropped")
    if options.redraw and not (options.out / "results.json").exists():
        parser.error(f"{options.out} has no results.json to redraw")
    options.cache = options.cache.resolve()  # the runners start in another folder
    return options


def prepare_job(name: str, options: argparse.Namespace) -> Job:
    workload = replace(WORKLOADS[name], rounds=options.rounds or WORKLOADS[name].rounds)
    try:
        folder = arrays.prepare(workload, options.cache / "arrays", options.data, options.text)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot prepare {name}: {error}. Check --data and --text.")
    return Job(workload, folder, options.device)


def run_job(job: Job, options: argparse.Namespace) -> Comparison:
    contenders = line_up(
        job.workload,
        options.contenders,
        options.device,
        all_variants=options.all_variants,
        engines=options.engines,
    )
    logs = options.out / "logs" / job.workload.name
    return compare(job, contenders, options.passes, options.cache / "environments", logs)


def main() -> None:
    options = parse_options()
    saved = options.out / "results.json"
    comparisons = results.load(saved)
    complete = {name for name, comparison in comparisons.items() if not comparison.failed}
    names = [name for name in options.workloads if not (options.resume and name in complete)]
    # All the data first, so that a missing file stops the run at its start.
    jobs = [] if options.redraw else [prepare_job(name, options) for name in names]
    for job in jobs:
        comparisons[job.workload.name] = run_job(job, options)
        results.save(comparisons, saved)

    ordered = [comparisons[name] for name in WORKLOADS if name in comparisons]
    (options.out / "results.md").write_text(table.render(ordered))
    chart.draw(ordered, options.out / "speed.png")
    print(f"\n{table.summary(ordered)}\n\nWrote results.md and speed.png in {options.out}")
    if any(comparisons[job.workload.name].failed for job in jobs):
        sys.exit(f"Some runs failed; their output is in {options.out / 'logs'}")


if __name__ == "__main__":
    main()
