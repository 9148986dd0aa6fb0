"""The `fewsync schema` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, say
from fewsync.core.errors import InputError
from fewsync.core.files import replace_text


@flags.for_settings("target", "client_column", "task", "sheet", "encoding", "header")
def schema(
    data: Annotated[
        str,
        Argument(
            metavar="DATA",
            help="The data to describe: a table, or anything else that `fewsync run --data` "
            "accepts.",
        ),
    ],
    *,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column to leave out. You can repeat this flag."),
    ] = None,
    categorical: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="A column whose numbers stand for categories. You can repeat this flag.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The TOML file to write. By default, the schema is printed."),
    ] = None,
    **given: Any,
) -> None:
    """Draft a schema: a file that states how data becomes numbers.

    The schema gives each column's kind, its categories or its mean and scale, and the target's
    classes. Read and edit the file, and then train with --set schema=FILE, so that nothing is
    guessed from the training data.

    A private run publishes its schema, so draft the schema for a private run from public or made-up
    data.
    """
    from fewsync.data.options import ReadOptions
    from fewsync.data.reader import read_source
    from fewsync.data.schema import schema_text

    with errors_as_messages():
        options = ReadOptions(
            **{name: value for name, value in given.items() if value is not None},
            ignore=tuple(ignore or ()),
            categorical=tuple(categorical or ()),
            purpose="schema",
        )
        splits = read_source(data, options)
        assert splits.encoder is not None
        text = schema_text(splits.encoder, splits.left_out)
        say("\n".join(splits.notes), err=True)
        if out is None:
            echo(text.encode(), nl=False)  # TOML is UTF-8, whatever the pipe's encoding.
            return
        if out.exists() and out.read_bytes().splitlines() != text.encode().splitlines():
            raise InputError(f"{out} exists, and may hold your edits. Delete it, or change --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_text(out, text)
        say(f"Saved in {out}. Read it, and then train with --set schema={out}")
