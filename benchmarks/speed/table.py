"""The results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.speed.results import Comparison, Entry

SUMMARY_COLUMNS = (
    "workload",
    "fewsync, s a round",
    "fastest peer",
    "its s a round",
    "speed-up on that peer",
    "speed-up on the plain loop",
)
ENTRY_COLUMNS = (
    "contender",
    "s a round",
    "quartiles",
    "s to end of round 1, cold",
    "warm",
    "peak MB",
    "share of peak",
    "test accuracy",
    "test loss",
)


def render(comparisons: Sequence[Comparison]) -> str:
    method = Path(__file__).with_name("method.md").read_text()
    return "\n\n".join(["# Speed", summary(comparisons), *map(_section, comparisons), method])


def summary(comparisons: Sequence[Comparison]) -> str:
    return _table(SUMMARY_COLUMNS, map(_summary_row, comparisons))


def three_digits(seconds: float) -> str:
    return f"{seconds:#.3g}".rstrip(".")


def _summary_row(comparison: Comparison) -> list[str]:
    ours, peer = comparison.fewsync, comparison.fastest_peer

    def speed_up(other: Entry | None) -> str:
        return f"{other.median / ours.median:.2f}×" if ours and other else "–"

    return [
        comparison.workload.name,
        three_digits(ours.median) if ours else "–",
        str(peer.contender) if peer else "–",
        three_digits(peer.median) if peer else "–",
        speed_up(peer),
        speed_up(comparison.fastest("plain")),
    ]


def _section(comparison: Comparison) -> str:
    workload = comparison.workload
    timed = [entry for entry in comparison.entries if entry.runs]
    passes = max((len(entry.runs) for entry in timed), default=0)
    versions = {name: v for entry in timed for name, v in entry.runs[0].versions.items()}
    notes = [
        f"Passes × rounds: {passes} × {workload.rounds}. Data: `{comparison.arrays}`.",
        f"A round is {comparison.flops_per_round / 1e9:,.1f} GFLOP; the measured peak is "
        f"{comparison.peak_flops / 1e9:,.0f} GFLOP/s.",
        ", ".join([comparison.machine, *(f"{name} {v}" for name, v in sorted(versions.items()))]),
        *(f"{e.contender}: n/a, {e.absence}" for e in comparison.entries if e.absence),
    ]
    return "\n\n".join(
        [
            f"## {workload.name}",
            workload.describe(),
            _table(ENTRY_COLUMNS, (_entry_row(comparison, e) for e in comparison.entries)),
            "\n".join(f"- {note}" for note in notes),
        ]
    )


def _entry_row(comparison: Comparison, entry: Entry) -> list[str]:
    if not entry.runs:
        return [str(entry.contender), "n/a", *[""] * (len(ENTRY_COLUMNS) - 2)]
    cold, *warm = (run.seconds_to_first_round for run in entry.runs)
    peak_bytes = max(run.peak_bytes for run in entry.runs)
    return [
        str(entry.contender),
        three_digits(entry.median),
        "–".join(map(three_digits, entry.quartiles)),
        f"{cold:.1f}",
        f"{min(warm):.1f}" if warm else "–",
        f"{peak_bytes / 1e6:,.0f}" if peak_bytes else "–",
        f"{comparison.share_of_peak(entry):.1%}",
        f"{statistics.mean(run.test_accuracy for run in entry.runs):.1%}",
        f"{statistics.mean(run.test_loss for run in entry.runs):.2f}",
    ]


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    alignment = ["---", *["--:"] * (len(columns) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, alignment, *rows))
