"""`fewsync report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fewsync.cli.messages import errors_as_messages, say


def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Runs, comparisons, or folders that hold them.")
    ],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Else report/ inside a lone DIR, or in the current folder."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        Option("--target", help="An accuracy to count the rounds to, such as 71%. Repeatable."),
    ] = None,
    rounds: Annotated[
        list[int] | None, Option("--round", help="A round to give the accuracy at. Repeatable.")
    ] = None,
    link: Annotated[
        str | None,
        Option(help='Each client\'s link, for the modelled time, such as "1 Gbit/s, 20 ms".'),
    ] = None,
    baseline: Annotated[
        str | None, Option(help="The method to set the others against. Else FedAvg, or the first.")
    ] = None,
) -> None:
    """Turn runs into a page, tables and figures.

    Runs that differ only in their seed are pooled. Runs that are still going can be reported too.
    """
    from fewsync.reports import write_report

    with errors_as_messages():
        written = write_report(
            folders, out, targets=targets or (), rounds=rounds or (), link=link, baseline=baseline
        )
    say(f"{written.summary}\n\nReport: {written.page}")
