"""The `fewsync report` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, say
from fewsync.core.declarations import declarations
from fewsync.experiments.config import Ranking


@flags.for_settings(*declarations(Ranking))
def report(
    folders: Annotated[
        list[Path],
        Argument(
            metavar="DIR...",
            help="The folders of runs or comparisons, or folders that contain them.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The folder for the report. The default is report/ inside DIR if you give "
            "one DIR, and report/ in the current folder if you give several.",
        ),
    ] = None,
    targets: Annotated[
        list[str] | None,
        Option(
            "--target",
            help="Report how many rounds each method needs to reach this accuracy, such as "
            "71%, or this value of the score to rank by. You can repeat this flag.",
        ),
    ] = None,
    rounds: Annotated[
        list[int] | None,
        Option(
            "--round", help="Report each method's accuracy at this round. You can repeat this flag."
        ),
    ] = None,
    link: Annotated[
        str | None,
        Option(
            help="The bandwidth and round-trip time of each client's network link, such as "
            '"1 Gbit/s, 20 ms". The report uses them to model the training time.'
        ),
    ] = None,
    **given: Any,
) -> None:
    """Turn runs into an HTML page, tables and figures.

    Runs that differ only in their seed are reported together, as one method. You can also report
    runs that are still training.
    """
    from fewsync.reports import write_report

    with errors_as_messages():
        written = write_report(
            folders,
            out,
            targets=targets or (),
            rounds=rounds or (),
            link=link,
            **given,
        )
    say(f"{written.summary}\n\nReport: {written.page}")
