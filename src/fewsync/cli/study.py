"""The `fewsync study` command and its subcommands."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Context, Option

from fewsync.cli.messages import errors_as_messages, say

app = typer.Typer(
    help="Test a claim of Hou et al., or of Cheng and Glasgow.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _values(text: str) -> list[int | float | str]:
    """Parses a list such as ``1,2,4``. The study checks the values later."""
    return [_typed(word) for word in text.replace(",", " ").split()]


def _typed(word: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return word


def _list(help: str) -> Any:
    return Option(help=help, parser=_values, metavar="A,B,...")


Runs = Annotated[int, Option(help="The number of independent runs for each setting.")]
Seed = Annotated[int, Option(help="The seed for every random draw.")]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR", help="The folder for the results. The default is a new folder under runs/."
    ),
]


@app.command()
def escape(
    context: Context,
    sharpness: Annotated[
        Any, _list("The values of the minimum's sharpness k. Give at least three.")
    ] = "1.5,1.7,1.9,2.2,2.5,3",
    variance: Annotated[
        Any,
        _list(
            "The variances of the noise. The paper uses 4, but the expected loss keeps "
            "its two wells only below 1.93."
        ),
    ] = "1.5,4",
    runs: Runs = 100,
    pilot_rounds: Annotated[
        int,
        Option(
            help="Each algorithm gets the learning rate at which half of its runs escape the "
            "sharpest minimum in about this many rounds."
        ),
    ] = 200,
    max_rounds: Annotated[
        int,
        Option(
            help="A run that has not escaped after this many rounds stops, and counts as censored."
        ),
    ] = 5000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Measure how the time to escape a minimum depends on its sharpness."""
    _run("escape", context.params)


@app.command()
def saddle(
    context: Context,
    curvatures: Annotated[
        Any, _list("The Hessian's eigenvalues. Each is used once with each sign.")
    ] = "0.001,0.003,0.01,0.03,0.1",
    lr: Annotated[float, Option(help="The workers' learning rate.")] = 1e-5,
    batch_size: Annotated[int, Option(help="The number of examples in each round.")] = 10,
    rounds: Annotated[int, Option(help="The number of rounds in each run.")] = 1000,
    warmup: Annotated[
        int,
        Option(
            help="The number of rounds for which a run is first held at the saddle, so that "
            "the server's state settles."
        ),
    ] = 500,
    runs: Runs = 2000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Measure how far runs move from a saddle point.

    The displacement is measured along each eigenvector of the Hessian.
    """
    _run("saddle", context.params)


@app.command()
def local_vs_minibatch(
    context: Context,
    problems: Annotated[
        Any, _list("The names of the problems to run.")
    ] = "strongly-convex,convex,weakly-convex,logistic",
    workers: Annotated[Any, _list("The values of M, the number of workers.")] = "1,4,16",
    local_steps: Annotated[
        Any, _list("The values of K, the number of local steps in a round.")
    ] = "1,2,4,8,16,32,64",
    rounds: Annotated[Any, _list("The values of R, the number of rounds.")] = "4,16,64",
    noise: Annotated[
        Any, _list("The sizes of the Gaussian gradient noise, in every problem except logistic.")
    ] = "0.1,0.3,1,3,10,30",
    batch_sizes: Annotated[
        Any, _list("The batch sizes of the logistic problem, which set its gradient noise.")
    ] = "1,4,16",
    beta1: Annotated[float, Option(help="The momentum coefficient.")] = 0.9,
    quantile: Annotated[
        float,
        Option(help="The quantile of the error, over the runs, that is tuned for and compared."),
    ] = 0.95,
    runs: Runs = 100,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Find where local steps beat one large batch per round.

    The study sweeps the workers M, the local steps K and the rounds R in turn. While it sweeps one,
    the other two stay at the middle values of their lists.
    """
    _run("local-vs-minibatch", context.params)


@app.command()
def heavy_tails(
    context: Context,
    steps: Annotated[
        Any, _list("The run lengths to try, in steps.")
    ] = "4,6,8,11,16,23,32,45,64,91",
    degrees: Annotated[Any, _list("The degrees of freedom of the Student-t noise.")] = "3,5",
    alpha: Annotated[
        float,
        Option(
            help="The order of the noise's bounded moment, in the example of Cheng and "
            "Glasgow's Theorem E.1."
        ),
    ] = 4,
    target: Annotated[
        float, Option(help="A run fails if it ends with at least this share of its starting loss.")
    ] = 0.25,
    lr: Annotated[
        float | None,
        Option(
            help="One learning rate for every run length. By default, each length gets its own."
        ),
    ] = None,
    runs: Runs = 100_000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Count SGD's failures under heavy-tailed noise.

    The study compares runs with and without gradient clipping.
    """
    _run("heavy-tails", context.params)


def _run(name: str, flags: Mapping[str, Any]) -> None:
    from fewsync import studies
    from fewsync.core.output import new_folder
    from fewsync.studies.output import folder_of

    settings = dict(flags)
    out = settings.pop("out")
    with errors_as_messages():
        if out is not None:  # Before the work, and not after it.
            folder_of(name, out).claim([f"{name}.{kind}" for kind in ("csv", "png", "pdf", "json")])
        study = getattr(studies, name.replace("-", "_"))(**settings, progress=True)
        say(study.summary)
        paths = study.save(out or new_folder(name))
    say(f"\nSaved in {paths[0].parent}: {', '.join(path.name for path in paths)}")
