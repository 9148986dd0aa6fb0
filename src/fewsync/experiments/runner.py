"""Running a configuration into a folder, and resuming it from there."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from typing import Any

from fewsync import data
from fewsync.core.errors import InputError
from fewsync.core.launch import is_first_rank
from fewsync.core.output import new_folder
from fewsync.experiments.config import RunConfig, anchored, resolve
from fewsync.experiments.outcome import outcome_of
from fewsync.experiments.problem import Problem
from fewsync.experiments.protection import aggregator_of, attack_of, privacy_of
from fewsync.experiments.trained import encoder_text
from fewsync.runs.descriptions import config_path, read_config, write_outcome
from fewsync.runs.files import settings_in
from fewsync.runs.folder import RunFolder
from fewsync.simulation.options import FREE_ON_RESUME
from fewsync.simulation.result import Callback, DivergedError, Result
from fewsync.simulation.simulate import simulate
from fewsync.simulation.tensorboard import TensorBoard

FREE = (FREE_ON_RESUME | {"data", "device", "tensorboard"}) & set(RunConfig.model_fields)
"""The settings that may change when a run resumes."""

_PASSED_ON = {
    name
    for name, parameter in signature(simulate).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name in RunConfig.model_fields
}


def data_name(config: RunConfig) -> str:
    return config.dataset or Path(config.data or "").name


def method_name(config: RunConfig) -> str:
    return config.label or Path(config.algorithm).name


def folder_for(config: RunConfig, subject: str) -> Path:
    if config.out is not None:
        return Path(config.out).expanduser()
    return new_folder(f"{data_name(config)} {subject}")


def stored_config(folder: Path, changes: Mapping[str, Any]) -> RunConfig:
    """The configuration of the run in `folder`, with such `changes` as leave it the same run."""
    stored = anchored(read_config(folder), folder)
    with settings_in(config_path(folder)):
        before = resolve(stored).located()
    after = resolve(stored, changes).located()
    for name in RunConfig.model_fields.keys() - FREE:
        if getattr(before, name) != getattr(after, name):
            raise InputError(
                f"A resumed run cannot change its {name}, only: {', '.join(sorted(FREE))}."
            )
    return after


def run_problem(
    problem: Problem,
    folder: Path,
    *,
    resume: bool,
    progress: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Result:
    config = problem.config.located()
    if config.algorithm != method_name(config):  # so that reports do not show a whole path
        config = config.model_copy(update={"label": method_name(config)})
    encoder = problem.splits.encoder
    run_folder = RunFolder(folder, config.to_toml(), encoder_text(encoder) if encoder else None)
    with ExitStack() as stack:
        if config.tensorboard:
            callbacks = [*callbacks, stack.enter_context(TensorBoard(run_folder.tensorboard))]
        try:
            result = simulate_problem(
                problem,
                checkpoint=run_folder,
                resume=resume,
                progress=progress,
                callbacks=callbacks,
            )
        except DivergedError as error:
            if is_first_rank():
                write_outcome(folder, outcome_of(problem, error.result, str(error)))
            raise
    if is_first_rank():
        write_outcome(folder, outcome_of(problem, result, None))
    return result


def simulate_problem(problem: Problem, **more: Any) -> Result:
    config = problem.config
    arguments: dict[str, Any] = {
        **config.model_dump(include=_PASSED_ON),
        "loss": problem.loss,
        "batch_size": None if config.batch_size == "full" else config.batch_size,
        "augment": data.FlipCrop(config.crop_padding) if config.augment else None,
        "test": problem.test if config.evaluate_test else None,
        "validation": problem.validation,
        "privacy": privacy_of(config),
        "aggregator": aggregator_of(config),
        "attack": attack_of(config),
        "client_test": problem.client_test,
        "finetune_epochs": config.finetune_epochs or 0,
    }
    return simulate(problem.model, problem.clients, config.build_algorithm(), **arguments | more)
