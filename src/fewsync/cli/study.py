"""`fewsync study`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Context, Option

from fewsync.cli.messages import errors_as_messages, say

app = typer.Typer(
    help="Test a claim of the two papers, and draw what was measured.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _values(text: str) -> list[int | float | str]:
    """A list such as 1,2,4. The study itself says what is wrong with a value."""
    return [_typed(word) for word in text.replace(",", " ").split()]


def _typed(word: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return word


def _list(help: str) -> Any:
    return Option(help=help, parser=_values, metavar="A,B,...")


Runs = Annotated[int, Option(help="Repetitions of each setting.")]
Seed = Annotated[int, Option(help="Decides every random draw.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Where to write. By default, a new folder in runs/.")
]


@app.command()
def escape(
    context: Context,
    sharpness: Annotated[Any, _list("The values of k.")] = "1.5,1.7,1.9,2.2,2.5,3",
    variance: Annotated[
        Any, _list("Of the noise. The paper has 4; under 1.93 the loss keeps two wells.")
    ] = "1.5,4",
    runs: Runs = 100,
    pilot_rounds: Annotated[
        int, Option(help="Rates are set for the largest k to escape in about this many rounds.")
    ] = 200,
    max_rounds: Annotated[int, Option(help="Runs that last longer are censored.")] = 5000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Escape time from a minimum, against its sharpness."""
    _run("escape", context.params)


@app.command()
def saddle(
    context: Context,
    curvatures: Annotated[
        Any, _list("The Hessian's eigenvalues. Each comes with both signs.")
    ] = "0.001,0.003,0.01,0.03,0.1",
    lr: Annotated[float, Option(help="The workers' rate.")] = 1e-5,
    batch_size: Annotated[int, Option(help="The examples in a round.")] = 10,
    rounds: Annotated[int, Option(help="How long a run lasts.")] = 1000,
    warmup: Annotated[
        int, Option(help="Rounds at the saddle, to settle the server's state.")
    ] = 500,
    runs: Runs = 2000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Displacement from a saddle, along each Hessian direction."""
    _run("saddle", context.params)


@app.command()
def local_vs_minibatch(
    context: Context,
    problems: Annotated[
        Any, _list("The losses to try.")
    ] = "strongly-convex,convex,weakly-convex,logistic",
    workers: Annotated[Any, _list("The values of M.")] = "1,4,16",
    local_steps: Annotated[Any, _list("The values of K.")] = "1,2,4,8,16,32,64",
    rounds: Annotated[Any, _list("The values of R.")] = "4,16,64",
    noise: Annotated[Any, _list("The sizes of the Gaussian noise.")] = "0.1,0.3,1,3,10,30",
    batch_sizes: Annotated[Any, _list("These set the noise of logistic regression.")] = "1,4,16",
    beta1: Annotated[float, Option(help="The momentum.")] = 0.9,
    quantile: Annotated[float, Option(help="The quantile of the error to compare.")] = 0.95,
    runs: Runs = 100,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Where local steps beat one large batch a round.

    M, K and R are swept in turn, with the other two at the middle of their lists.
    """
    _run("local-vs-minibatch", context.params)


@app.command()
def heavy_tails(
    context: Context,
    steps: Annotated[Any, _list("The lengths of run.")] = "4,6,8,11,16,23,32,45,64,91",
    degrees: Annotated[Any, _list("The Student-t noise's degrees of freedom.")] = "3,5",
    alpha: Annotated[float, Option(help="The bounded moment in Theorem E.1's example.")] = 4,
    target: Annotated[
        float, Option(help="A run fails if this share of its starting loss is left.")
    ] = 0.25,
    lr: Annotated[
        float | None, Option(help="One rate for all lengths. By default, each has its own.")
    ] = None,
    runs: Runs = 100_000,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Failures under heavy-tailed noise, with and without clipping."""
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
