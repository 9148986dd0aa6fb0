"""The `fewsync predict` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, say
from fewsync.core.errors import InputError
from fewsync.core.files import replace_text

_PLACES = (b"line", b"row", b"file")


@flags.for_settings("sheet", "encoding", "header")
def predict(
    run: Annotated[
        Path, Argument(metavar="RUN", help="The folder of a finished run or a saved predictor.")
    ],
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="The examples to predict for: one file that holds a table, arrays or text, "
            "or image files, or a folder of images.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The CSV file to write. By default, the predictions are printed."
        ),
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column with the probability of each class.")
    ] = False,
    model: Annotated[
        str | None,
        Option(
            metavar="MODULE:FUNCTION",
            help="The function that builds the run's model, if the model is your own code.",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Apply a run's model to new examples.

    The new examples are encoded in the same way as the training examples. Each prediction uses your
    own labels or units, and appears beside the line, row or file that it belongs to.
    """
    from fewsync.data.images import is_image
    from fewsync.experiments.predictor import answers, load

    with errors_as_messages():
        if len(files) > 1 and not all(is_image(file.name) for file in files):
            raise InputError("Give one file or folder, or else only images.")
        if out is not None:
            _check_replaceable(out)
        examples = files if len(files) > 1 else files[0]
        table = answers(load(run, model), examples, probabilities, **given)
        text = table.to_csv(float_format="%.10g", lineterminator="\n")
        if out is None:
            echo(text.encode(), nl=False)  # UTF-8, as in a file, whatever the pipe's encoding.
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            replace_text(out, text)
            say(f"Predictions: {len(table):,}, saved in {out}")


def _check_replaceable(out: Path) -> None:
    """Raises `InputError` unless `out` is a CSV file that is new, empty or holds predictions.

    This keeps the command from overwriting the user's data.
    """
    if out.suffix.lower() != ".csv":
        raise InputError(f"Predictions are CSV, so --out must end in .csv, unlike {out}.")
    if out.exists():
        with out.open("rb") as file:
            start = file.readline(100).strip().split(b",")
        if start != [b""] and (start[1:2] != [b"prediction"] or start[0] not in _PLACES):
            raise InputError(f"{out} exists, and holds no predictions. Choose another --out.")
