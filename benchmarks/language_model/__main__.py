"""Run it as root with `python -m benchmarks.language_model TEXT`. Finished runs are kept."""

import argparse
import json
import math
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.language_model.methods import BASELINE, COMMON_PERIOD, METHODS
from benchmarks.slow_link import slow_link

RATES = (2e-3, 6e-3, 1.8e-2)


def complete(runs: list[dict], text: Path, results: Path, rate: str) -> list[dict]:
    """`runs` with their curves, training those that `results` lacks."""

    def curve_of(run: dict) -> list[dict] | None:
        lines = results.read_text().splitlines() if results.exists() else []
        return next((r["curve"] for r in map(json.loads, lines) if run.items() <= r.items()), None)

    if missing := [run for run in runs if curve_of(run) is None]:
        with slow_link(rate) as hosts, ExitStack() as stack:
            ranks = []
            for rank, host in enumerate(hosts):
                command = host.command(
                    *(f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500"),
                    *("WORLD_SIZE=2", f"RANK={rank}", sys.executable),
                    *("-m", "benchmarks.language_model.rank", str(text), str(results)),
                    json.dumps(missing),
                )
                ranks.append(stack.enter_context(subprocess.Popen(command)))
                stack.callback(ranks[-1].kill)
            if any(rank.wait() for rank in ranks):
                sys.exit("A rank failed.")
    return [run | {"curve": curve_of(run)} for run in runs]


def final_loss(run: dict) -> float:
    loss = run["curve"][-1]["loss"]
    return loss if math.isfinite(loss) else math.inf


def table(runs: list[dict]) -> str:
    baseline = next(run["curve"][-1] for run in runs if run["method"] == BASELINE)
    lines = [
        "| method | rate | final loss | over DDP's | MB | times fewer | seconds | share of DDP's |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for run in runs:
        end, edge = run["curve"][-1], "†" if run["lr"] in (RATES[0], RATES[-1]) else ""
        lines.append(
            f"| {run['method']} | {run['lr']}{edge} | {end['loss']:.3f} "
            f"| {end['loss'] / baseline['loss'] - 1:+.1%} | {end['bytes'] / 1e6:,.0f} "
            f"| {baseline['bytes'] / end['bytes']:.1f} | {end['seconds']:.0f} "
            f"| {end['seconds'] / baseline['seconds']:.2f} |"
        )
    return "\n".join([*lines, "", "† at the edge of the grid"])


def draw(runs: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    by_time, by_bytes = figure.subplots(1, 2, sharey=True)
    for run in runs:
        seconds, sent, loss = (
            [p[key] for p in run["curve"]] for key in ("seconds", "bytes", "loss")
        )
        style = {"color": "black"} if run["method"] == BASELINE else {}
        by_time.plot(seconds, loss, ".-", label=run["method"], **style)
        by_bytes.plot([count / 1e6 for count in sent], loss, ".-", **style)
    by_time.set(xlabel="seconds", ylabel="validation loss (nats a character)")
    by_bytes.set(xlabel="MB on the link, both directions", xscale="log")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("--periods", type=int, default=12, help=f"of {COMMON_PERIOD} steps each")
    parser.add_argument("--tuning-periods", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / "runs.jsonl"

    # The link's rate changes no loss, so tuning has a fast one.
    tuning = {"stage": "tuning", "steps": arguments.tuning_periods * COMMON_PERIOD}
    grid = [tuning | {"method": method, "lr": lr} for method in METHODS for lr in RATES]
    tried = complete(grid, arguments.text, results, "10gbit")
    winners = (
        min((r for r in tried if r["method"] == method), key=final_loss) for method in METHODS
    )
    final = {"stage": "final", "steps": arguments.periods * COMMON_PERIOD}
    chosen = [final | {"method": run["method"], "lr": run["lr"]} for run in winners]
    runs = complete(chosen, arguments.text, results, "100mbit")

    print(table(runs))
    draw(runs, arguments.out / "slow-link.png")


if __name__ == "__main__":
    main()
