"""`fewsync landscape`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fewsync.cli.messages import errors_as_messages, say


def landscape(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="The folders of runs, or of a comparison.")
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the results. Else a new folder in runs/.")
    ] = None,
    examples: Annotated[int, Option(help="The size of the sample of training data.")] = 1000,
    points: Annotated[int, Option(help="Along each side of the grid. Odd.")] = 21,
    radius: Annotated[float, Option(help="The furthest step, in filter norms.")] = 1.0,
    probes: Annotated[int, Option(help="Random vectors for the trace.")] = 20,
    batch_size: Annotated[int, Option(help="Examples at a time. Bounds memory.")] = 256,
    seed: Annotated[int, Option(help="Decides the sample, the directions and the probes.")] = 0,
    data: Annotated[str | None, Option(help="Where the runs' data is, if it has moved.")] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="MODULE:FUNCTION", help="The runs' model, if it is your own. Repeatable."),
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Draw the loss around trained models, with their sharpness.

    Runs that differ only in their seed are one method: their sharpness is averaged, and the lowest
    seed is drawn. Every method gets the same directions and the same scale.
    """
    from fewsync.core.output import OutputFolder, new_folder
    from fewsync.geometry import findings, output
    from fewsync.geometry.runs import find_methods
    from fewsync.geometry.survey import Survey, measure

    note = partial(say, err=True)
    with errors_as_messages():
        survey = Survey(
            examples=examples,
            points=points,
            radius=radius,
            probes=probes,
            batch_size=batch_size,
            seed=seed,
            device=device,
        )
        methods = find_methods(folders, data, note, model or ())
        folder = OutputFolder(out or new_folder("landscape"), "landscape")
        folder.claim(output.FILES)
        runs, surfaces = measure(methods, survey, note)
        say("\n".join([findings.table(runs), "", *findings.remarks(runs, methods), ""]))
        folder.write(output.files(runs, surfaces))
    say(f"Saved in {folder.path}: {', '.join(output.FILES)}")
