"""`fewsync predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, say
from fewsync.core.errors import InputError
from fewsync.core.files import replace_text

_PLACES = (b"line", b"row", b"file")


def predict(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of a finished run.")],
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="A table, arrays or text; or pictures, or their folder."),
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A CSV file to write. Else it is printed.")
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
    model: Annotated[
        str | None,
        Option(metavar="MODULE:FUNCTION", help="The run's model, if it is your own code."),
    ] = None,
    sheet: flags.Sheet = None,
    encoding: flags.Encoding = None,
    header: flags.Header = None,
) -> None:
    """Apply a run's model to new examples.

    They are encoded as the training examples were. Each answer is in your own labels or units,
    beside the line, row or file that it is for.
    """
    from fewsync.data.pictures import is_picture
    from fewsync.experiments.predictor import answers, load

    with errors_as_messages():
        if len(files) > 1 and not all(is_picture(file.name) for file in files):
            raise InputError("Give one file or folder, or else only pictures.")
        if out is not None:
            _check_replaceable(out)
        examples = files if len(files) > 1 else files[0]
        table = answers(load(run, model), examples, probabilities, sheet, encoding, header)
        text = table.to_csv(float_format="%.10g", lineterminator="\n")
        if out is None:
            echo(text.encode(), nl=False)  # UTF-8, as in a file, whatever the pipe's encoding.
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            replace_text(out, text)
            say(f"Predictions: {len(table):,}, saved in {out}")


def _check_replaceable(out: Path) -> None:
    """Earlier predictions may be replaced, but never the user's data."""
    if out.suffix.lower() != ".csv":
        raise InputError(f"Predictions are CSV, so --out must end in .csv, unlike {out}.")
    if out.exists():
        with out.open("rb") as file:
            start = file.readline(100).strip().split(b",")
        if start != [b""] and (start[1:2] != [b"prediction"] or start[0] not in _PLACES):
            raise InputError(f"{out} exists, and holds no predictions. Choose another --out.")
