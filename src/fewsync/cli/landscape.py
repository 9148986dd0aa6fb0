"""The `fewsync landscape` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fewsync.cli.messages import errors_as_messages, say


def landscape(
    folders: Annotated[
        list[Path],
        Argument(
            metavar="DIR...", help="The folders of trained runs, or the folder of a comparison."
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The folder for the results. The default is a new folder under runs/.",
        ),
    ] = None,
    examples: Annotated[
        int, Option(help="The number of training examples to measure the loss on.")
    ] = 1000,
    points: Annotated[
        int, Option(help="The number of points along each side of the grid. It must be odd.")
    ] = 21,
    radius: Annotated[
        float,
        Option(
            help="How far the grid reaches from the trained weights. At 1, each filter moves "
            "by its own norm."
        ),
    ] = 1.0,
    probes: Annotated[
        int, Option(help="The number of random vectors used to estimate the Hessian's trace.")
    ] = 20,
    batch_size: Annotated[
        int, Option(help="The number of examples evaluated at once. Lower it to use less memory.")
    ] = 256,
    seed: Annotated[
        int, Option(help="The seed that chooses the examples, the directions and the probes.")
    ] = 0,
    data: Annotated[
        str | None, Option(help="The path of the runs' data, if the data has moved since training.")
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="MODULE:FUNCTION",
            help="The function that builds the runs' model, if the model is your own code. "
            "You can repeat this flag.",
        ),
    ] = None,
    device: Annotated[str, Option(help="The device to compute on: cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Plot the loss around trained models, and measure sharpness.

    Runs that differ only in their seed count as one method. Their sharpness is averaged, and the
    run with the lowest seed is plotted. Every method is plotted along the same directions and on
    the same scale.
    """
    from fewsync.core.output import OutputFolder, new_folder
    from fewsync.geometry import findings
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
        folder.claim(findings.FILES)
        runs, surfaces = measure(methods, survey, note)
        say("\n".join([findings.table(runs), "", *findings.remarks(runs, methods), ""]))
        folder.write(findings.files(runs, surfaces))
    say(f"Saved in {folder.path}: {', '.join(findings.FILES)}")
