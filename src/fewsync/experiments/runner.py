"""Runs a configuration, saves the run and its outcome in a folder, and resumes it from there."""

import math
import tomllib
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
import torch.nn.functional as F
from torch import nn

import fewsync.migration as migration
from fewsync import data
from fewsync.adapters.batch import Batch
from fewsync.adapters.objective import Objective
from fewsync.adapters.replica import Replica, Template
from fewsync.core.errors import InputError
from fewsync.core.launch import is_first_rank
from fewsync.core.output import new_folder
from fewsync.experiments.config import RunConfig, aggregator_of, anchored, attack_of, privacy_of
from fewsync.experiments.problem import Problem
from fewsync.experiments.resolving import resolve
from fewsync.experiments.trained import encoder_text, weights_file
from fewsync.experiments.user_code import imported
from fewsync.runs.descriptions import (
    ClientOutcome,
    Outcome,
    config_path,
    read_config,
    read_header,
    write_outcome,
)
from fewsync.runs.files import PRIVATE, settings_in
from fewsync.runs.folder import RunFolder
from fewsync.runs.private import public_settings, whole
from fewsync.simulation.checks import checked_device
from fewsync.simulation.fingerprint import fingerprint
from fewsync.simulation.options import FREE_ON_RESUME
from fewsync.simulation.result import Callback, DivergedError, Result
from fewsync.simulation.simulate import simulate
from fewsync.simulation.tensorboard import TensorBoard

FREE = (FREE_ON_RESUME | {"data", "schema", "device", "tensorboard"}) & set(RunConfig.model_fields)
"""The settings that may change when a run resumes."""

_PASSED_ON = {
    name
    for name, parameter in signature(simulate).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name in RunConfig.model_fields
}

_BATCH = 128
_MAX_LISTED = 100


def data_name(config: RunConfig) -> str:
    return config.dataset or Path(config.data or "").name


def method_name(config: RunConfig) -> str:
    return config.label or Path(config.algorithm).name


def folder_for(config: RunConfig, subject: str) -> Path:
    """Returns the `out` folder, or else a new path named after the data and `subject`."""
    if config.out is not None:
        return Path(config.out).expanduser()
    # The name of a private file could give someone away.
    name = PRIVATE if privacy_of(config) and not config.dataset else data_name(config)
    return new_folder(f"{name} {subject}")


def stored_config(folder: Path, changes: Mapping[str, Any]) -> RunConfig:
    """Returns the configuration of the run in `folder`, with `changes` applied.

    Raises `InputError` if a change would make it a different run.
    """
    migration.check_no_seeded_noise(folder)
    if read_header(folder).identity.get("privacy") and whole(folder) == folder:
        raise InputError(f"Cannot resume {folder} without its {PRIVATE} folder.")
    stored = anchored(read_config(folder), config_path(folder).parent)
    with settings_in(config_path(folder)):
        before = resolve(stored).located()
    after = resolve(stored, changes).located()
    for name in RunConfig.model_fields.keys() - FREE:
        if getattr(before, name) != getattr(after, name):
            raise InputError(
                f"A resumed run cannot change its {name}, only: {', '.join(sorted(FREE))}."
            )
    return after


def start_fingerprint(config: RunConfig) -> dict[str, int]:
    """Returns the checksum of the weights that `start_from` names, if it is set."""
    if not config.start_from:
        return {}
    return {
        "the run that start_from names": zlib.crc32(weights_file(config.start_from).read_bytes())
    }


def _folder_of(problem: Problem, path: Path) -> RunFolder:
    """Returns a `RunFolder` at `path` that also stores the command's config and encoder."""
    config, splits = problem.config.located(), problem.splits
    if config.algorithm != method_name(config):  # so that reports do not show a whole path
        config = config.model_copy(update={"label": method_name(config)})
    found, toml = start_fingerprint(config), config.to_toml()
    if config.model and ":" in config.model:
        found["the function that builds the model"] = fingerprint(imported(config.model))
    return RunFolder(
        path,
        is_private=privacy_of(config) is not None,
        config=toml,
        public_config=tomli_w.dumps(public_settings(tomllib.loads(toml))),
        encoder=encoder_text(splits.encoder) if splits.encoder else None,
        fingerprints=found,
        has_public_test=config.dataset is not None and splits.owners is None,
    )


def run_problem(
    problem: Problem,
    folder: Path,
    *,
    resume: bool,
    progress: bool = False,
    callbacks: Sequence[Callback] = (),
    **about: Any,
) -> Result:
    """Trains `problem`, and writes its outcome. `about` holds further fields of the `RunFolder`."""
    config, run_folder = problem.config, replace(_folder_of(problem, folder), **about)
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
    """Calls `simulate` on `problem`. The arguments in `more` override the configuration."""
    config = problem.config
    privacy = privacy_of(config)
    if privacy and not privacy.repeatable and config.patience:
        raise InputError(
            "patience would choose the model by its loss on the clients' own rows, which has no "
            "noise, so ε would not cover it. Leave patience out, and set rounds."
        )
    arguments: dict[str, Any] = {
        **config.model_dump(include=_PASSED_ON),
        "loss": problem.loss,
        "augment": data.FlipCrop(config.crop_padding) if config.augment else None,
        "test": problem.test if config.evaluate_test else None,
        "validation": problem.validation,
        "privacy": privacy,
        "aggregator": aggregator_of(config),
        "attack": attack_of(config),
        "client_test": problem.client_test,
        "finetune_epochs": config.finetune_epochs or 0,
    }
    return simulate(problem.model, problem.clients, config.build_algorithm(), **arguments | more)


def outcome_of(problem: Problem, result: Result, failure: str | None) -> Outcome:
    """Returns a run's `Outcome`. `failure` is the error's message if the run diverged."""
    splits = problem.splits
    measure, clients = _clients(problem, result) if problem.config.evaluate_test else (None, [])
    return Outcome(
        rounds=problem.config.rounds,
        diverged=failure is not None,
        message=failure,
        class_names=[str(name) for name in splits.class_names or range(splits.classes or 0)],
        client_measure=measure,
        clients=clients,
    )


def _clients(problem: Problem, result: Result) -> tuple[str | None, list[ClientOutcome]]:
    splits, count, model = problem.splits, len(problem.clients), result.model
    owners = splits.owners if problem.config.partition == "natural" else None
    labels = [targets.flatten().numpy() for _, targets in problem.clients]

    measure, means = None, np.full((count, 2), np.nan)
    with np.errstate(invalid="ignore"):  # A client with nothing to test on gets NaN.
        if scores := result.client_scores:
            measure = "own test examples"
            means = np.array([[s.get(key, np.nan) for key in ("loss", "accuracy")] for s in scores])
        elif owners is not None:
            measure, means = (
                "own test examples",
                _means(_scores(problem, model), owners.test, count),
            )
        elif splits.classes is not None and splits.test[1].dim() == 1:
            measure, classes = "test set weighted by class mix", splits.test[1].numpy()
            by_class = _means(_scores(problem, model), classes, splits.classes)
            is_tested = np.bincount(classes, minlength=splits.classes) > 0
            tested = [own[is_tested[own]] for own in labels]
            means = np.stack([by_class[own].sum(0) / len(own) for own in tested])
    return measure, [
        ClientOutcome(
            name=owners.names[client] if owners else str(client),
            examples=len(problem.clients[client][1]),
            classes=None if splits.classes is None else _mix(labels[client], splits.classes),
            loss=loss if math.isfinite(loss) else None,
            accuracy=accuracy if math.isfinite(accuracy) else None,
        )
        for client, (loss, accuracy) in enumerate(means.tolist())
    ]


def _mix(labels: np.ndarray, classes: int) -> list[int] | dict[int, int]:
    if classes <= _MAX_LISTED:
        return list(np.bincount(labels, minlength=classes).tolist())
    held, counts = np.unique(labels, return_counts=True)
    return dict(zip(held.tolist(), counts.tolist(), strict=True))


def _means(scores: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.stack([np.bincount(groups, column, count) for column in scores.T], axis=1)
    return sums / np.bincount(groups, minlength=count)[:, None]


@torch.no_grad()
def _scores(problem: Problem, model: nn.Module) -> np.ndarray:
    """Returns ``[test examples, 2]``: each example's loss, and whether its class was predicted."""
    device = checked_device(problem.config.device)
    template = Template(model, problem.loss, Objective(problem.loss), problem.config.autocast)
    replica = Replica(template, device, training=False)
    scores = []
    for inputs, targets in zip(*(part.split(_BATCH) for part in problem.test), strict=True):
        batch = Batch.of(inputs, targets).map(lambda x: x.to(device, copy=True))
        outputs = replica.forward(batch)[0].cpu().double()
        if problem.splits.classes is None:
            losses = (outputs - targets).square()
            hits = torch.full_like(losses, math.nan)
        else:
            losses = F.cross_entropy(outputs, targets, reduction="none")
            hits = (outputs.argmax(1) == targets).double()
        scores.append(torch.stack([x.reshape(len(x), -1).mean(1) for x in (losses, hits)], 1))
    return torch.cat(scores).numpy()
