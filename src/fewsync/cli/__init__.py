"""The `fewsync` command. Each subcommand imports torch only once it runs, so `--help` is quick."""

import io
import sys
from typing import Annotated

import typer
import typer.core

from fewsync.cli import study
from fewsync.cli.compare import compare
from fewsync.cli.deploy import deploy, join, serve
from fewsync.cli.landscape import landscape
from fewsync.cli.listing import list_choices
from fewsync.cli.predict import predict
from fewsync.cli.report import report
from fewsync.cli.run import run
from fewsync.cli.schema import schema
from fewsync.core.version import __version__

# Help is plain text, for speed. Typer 0.20 would still escape it for Rich, with stray backslashes.
typer.core.HAS_RICH = False

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run)
app.command("compare")(compare)
app.command("report")(report)
app.command("predict")(predict)
app.command("schema")(schema)
app.command("deploy")(deploy)
app.command("serve")(serve)
app.command("join")(join)
app.command("landscape")(landscape)
app.add_typer(study.app, name="study")
app.command("list")(list_choices)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fewsync {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train PyTorch models with few synchronisations."""


def main() -> None:
    """Runs the `fewsync` command on the process's arguments."""
    # A pipe may have a narrow encoding, as on Windows. Escape the characters that it lacks, as
    # Python already does for stderr.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="fewsync")
