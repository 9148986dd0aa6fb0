"""The `fewsync run` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, resumable, say
from fewsync.core.launch import is_launched
from fewsync.experiments.config import RunConfig
from fewsync.runs.files import PRIVATE

if TYPE_CHECKING:
    from fewsync.simulation.result import Result


@flags.for_settings(*flags.OF_A_RUN)
def run(
    source: flags.Source = None,
    *,
    assignments: flags.Assignments = None,
    resume: flags.Resume = None,
    **given: Any,
) -> None:
    """Train a model across simulated clients.

    With no arguments, this trains on the built-in digits with FedAdamom. `fewsync list` shows the
    names and the settings that you can choose from. If --model names your own function, that
    function is called with no arguments, or with (input_shape, outputs) if it requires arguments.

    The exit code is 2 for bad input, 1 for a failure and 130 when interrupted.
    """
    from fewsync.experiments import runner
    from fewsync.experiments.baselines import for_its_algorithm
    from fewsync.experiments.problem import build_problem
    from fewsync.runs.descriptions import has_config

    with errors_as_messages():
        changes = flags.typed_settings(given, assignments)
        if resume is not None:
            flags.check_resumes_alone(source, given["out"])
            config = runner.stored_config(resume, changes)
        else:
            config = _new_config(source, changes)
        folder = resume or runner.folder_for(config, runner.method_name(config))

        with resumable("run", folder, lambda: has_config(folder)):
            problem = build_problem(config)
            ready = for_its_algorithm(runner.prepared(problem)).given(progress=True)
            estimate = [] if resume or is_launched() else ready.time_estimate(config.rounds)
            for note in (*problem.splits.notes, *estimate):
                say(note, err=True)
            result = ready.train(folder, resume=resume is not None)
    say(summary(problem.config, result, folder))


def _new_config(source: str | None, changes: dict[str, Any]) -> RunConfig:
    from fewsync.experiments import recipes
    from fewsync.experiments.resolving import RESERVED, merged, read_file, resolve
    from fewsync.experiments.user_code import check_name_clashes

    if source is not None and flags.is_recipe(source):
        base = recipes.for_one_run(source, str(changes.pop("algorithm", RunConfig.algorithm)))
    else:
        base = read_file(Path(source)) if source else {}
    if isinstance(algorithm := merged(base, changes).get("algorithm"), str):
        check_name_clashes(algorithm, RESERVED, [base, changes])
    return resolve(base, changes)


def summary(config: RunConfig, result: "Result", folder: Path) -> str:
    """Returns the lines that are printed at the end of a run."""
    from rich.filesize import decimal

    from fewsync.experiments.parts import privacy_of
    from fewsync.experiments.runner import data_name, method_name

    history = result.history
    lines = {
        "run": f"{method_name(config)} on {data_name(config)}, {config.clients} clients",
        "rounds": f"{len(history)} in {sum(record['seconds'] for record in history):.1f} s of "
        f"training, on the {result.engine} engine",
    }
    final = history[result.round - 1]
    if result.round < len(history):
        lines["model"] = f"from round {result.round}, which had the lowest validation loss"
    for split in ("validation", "test"):
        if f"{split}_accuracy" in final:
            lines[f"{split} accuracy"] = f"{final[f'{split}_accuracy']:.2%}"
        if f"{split}_loss" in final:
            lines[f"{split} loss"] = f"{final[f'{split}_loss']:.4f}"
    for noun, form in (("accuracy", ".2%"), ("loss", ".4f")):
        if (key := f"client_{noun}") in final:
            mean, worst, spread = (f"{final[key + end]:{form}}" for end in ("", "_worst", "_std"))
            lines[f"client {noun}"] = f"{mean}, worst tenth {worst}, deviation {spread}"
    if privacy := privacy_of(config.parts):
        bound = "up to " if privacy.unit == "example" else ""  # Each client has its own.
        lines["privacy"] = (
            f"epsilon {history[-1]['epsilon']:.4g} at delta {privacy.delta:g} for each "
            f"{privacy.unit}, with a noise multiplier of {bound}{result.noise_multiplier:g}"
        )
        if "privacy" in history[-1]:
            lines["privacy"] += f" ({history[-1]['privacy']}: anyone can subtract the noise)"
        else:
            lines["keep private"] = f"{folder / PRIVATE}, and the scores and traffic shown here"
    up, down = (decimal(sum(r[key] for r in history)) for key in ("bytes_up", "bytes_down"))
    lines |= {"traffic": f"{up} up, {down} down", "saved in": str(folder)}
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {text}" for name, text in lines.items())
