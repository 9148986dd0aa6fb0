"""The clients, held-out data and initial model that a configuration describes."""

import shlex
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsync import data
from fewsync.adapters.objective import Loss
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, generator
from fewsync.data.catalog import read_named
from fewsync.data.encoder import Encoder
from fewsync.data.holdout import BlindHoldout, Holdout, held_out
from fewsync.data.options import ReadOptions
from fewsync.data.partition import rows_by_owner
from fewsync.data.reader import read_source, with_schema
from fewsync.experiments.config import OwnData, RunConfig
from fewsync.experiments.parts import privacy_of
from fewsync.experiments.trained import (
    has_public_encoder,
    load_start,
    seeded_for,
    starting_encoder,
    was_trained_on,
    weights_file,
)
from fewsync.experiments.user_code import find_model
from fewsync.migration import rows as format1
from fewsync.simulation.checks import checked_device

Pair = tuple[Tensor, Tensor]

OF_OWN_DATA = [field.name for field in fields(OwnData)]
_DEFAULT_CLIENTS, _CLIENT_TEST_SHARE = 20, 0.2


@dataclass(frozen=True)
class Problem:
    """Everything that a configured run trains on: its clients, held-out data, model and loss."""

    config: RunConfig
    """The configuration, including the defaults that depend on the data."""
    splits: data.Splits
    model: nn.Module
    loss: Loss
    clients: list[Pair]
    validation: Pair | None
    client_test: list[Pair] | None = None
    """Each client's test examples, or its validation examples if `evaluate_test` is false."""

    @property
    def test(self) -> Pair:
        return self.splits.test


def load_data(config: RunConfig) -> data.Splits:
    """Reads and encodes the data that `config` names."""
    checked_device(config.device)  # before a large data set is read for nothing
    _check_private_run(config)
    options, schema = read_options(config), config.schema
    read = (
        partial(read_source, config.data)
        if config.dataset is None
        else partial(read_named, config.dataset, config.data)
    )
    start = starting_encoder(config.start_from) if config.start_from else None
    if start is None:
        return read(options)
    try:
        if schema is not None and options.applying(start) != options:
            raise InputError(
                "it encodes its data otherwise than the schema. Leave out the schema, or name its "
                "model.safetensors to take only the weights"
            )
        if config.data_version == 1:
            return format1.started_from(start, read, options)
        return read(options.applying(start))
    except InputError as error:
        reason = str(error).rstrip(".")
        raise InputError(f"Cannot start from {config.start_from}: {reason}.") from None


def read_options(config: RunConfig) -> ReadOptions:
    """Returns the options with which `config` reads its data, including those of its schema."""
    defaults = vars(OwnData(data_version=config.data_version))
    given = {n: value for n in OF_OWN_DATA if (value := getattr(config, n)) != defaults[n]}
    if config.dataset is not None and given:
        raise InputError(
            f"{next(iter(given))} is for your own data: give --data PATH, without --dataset."
        )
    given["ignore"], schema = tuple(config.ignore), given.pop("schema", None)
    options = ReadOptions(**given, max_clients=config.max_clients, holdout=_holdout(config))
    return options if schema is None else with_schema(options, schema)


def _holdout(config: RunConfig) -> Holdout:
    if config.data_version == 1:
        return format1.PooledHoldout()
    return BlindHoldout() if protects_examples(config) else Holdout()


def protects_examples(config: RunConfig) -> bool:
    """Returns whether the run promises privacy for each example of the user's own data.

    No example's class may then decide where another example goes.
    """
    return config.dataset is None and config.parts.get("privacy_unit") == "example"


def _is_private(config: RunConfig) -> bool:
    """Returns whether the run promises privacy for the user's own data. Built-in data is public."""
    return config.dataset is None and privacy_of(config.parts) is not None


def _check_private_run(config: RunConfig) -> None:
    """Refuses a private run in which one client could change the encoding or the others' rows."""
    if not _is_private(config):
        _check_starting_encoder(config)
        return
    if config.data_version == 1:
        raise InputError(
            "These are the settings of a run of fewsync 0.1, which was not private: its scales and "
            "test rows depended on all the clients, and its noise on the stored seed. It cannot "
            "go on. Start a new run with a schema, and add --set data_version=2 if you reuse them."
        )
    if config.schema is None and not (config.start_from and starting_encoder(config.start_from)):
        named = {"--target": config.target, "--client-column": config.client_column}
        flags = "".join(f" {flag} {shlex.quote(name)}" for flag, name in named.items() if name)
        raise InputError(
            "A private run needs a schema, since scales, categories and classes that came from "
            "the private data would give it away. Draft one from public or made-up data of the "
            f"same form, with: fewsync schema PUBLIC_DATA{flags} --out schema.toml\n"
            "Then add: --set schema=schema.toml"
        )
    if config.start_from and was_trained_on(config.start_from, str(config.data)):
        raise InputError(
            f"{config.start_from} was trained on this very data, so a private run that starts "
            "from it would reveal more than its ε says. Start from a run on public data."
        )
    _check_starting_encoder(config)
    if config.max_clients is not None:
        raise InputError(
            "A private run cannot use max_clients, since one client's absence would bring another "
            "in. Leave it out, and set clients_per_round."
        )


def _check_starting_encoder(config: RunConfig) -> None:
    """Refuses a private run that would inherit, and so publish, an encoder of private data.

    A run with a schema is safe, because `load_data` requires the encoder to match the schema.
    """
    start = config.start_from
    if not start or config.schema is not None or privacy_of(config.parts) is None:
        return
    if starting_encoder(start) and not has_public_encoder(start):
        raise InputError(
            f"A private run would publish the scales and categories of {start}, which may come "
            "from private data. Start from a run that had a schema or a built-in data set. If its "
            "data is public, draft a schema from that with `fewsync schema`, and add: "
            "--set schema=schema.toml"
        )


def build_problem(config: RunConfig, splits: data.Splits | None = None) -> Problem:
    """Builds the clients, the held-out data and the initial model that `config` describes.

    None of these depends on the algorithm, so runs with the same seed start alike.
    """
    _check_private_run(config)  # A comparison that varies privacy reads its data only once.
    splits = splits or load_data(config)
    config = completed(config, splits)
    model = starting_model(config, splits.encoder)
    inputs, targets = splits.train
    held = validation_rows(config, splits)
    held = held[~np.isin(held, client_test_rows(config, splits))]
    scored = _without_gaps(config, splits, held)
    if config.patience is not None and not len(scored):
        raise InputError("patience needs a validation set: set validation_share, such as 0.1.")
    validation = (inputs[scored], targets[scored]) if len(scored) else None
    loss = loss_for(splits.classes)
    if config.client_test:
        clients, own = _with_own_tests(config, splits, held)
        return Problem(config, splits, model, loss, clients, validation, own)
    kept = np.delete(np.arange(len(targets)), held)
    parts = [kept[part] for part in _partition(config, splits, kept)]
    return Problem(config, splits, model, loss, data.split(splits.train, parts), validation)


def for_another_method(problem: Problem, config: RunConfig) -> Problem | None:
    """Returns `problem` with the same clients, for a `config` that differs only in its method.

    Returns None if anything else differs.
    """
    config = completed(config, problem.splits)
    method = {
        name: getattr(config, name) for name in ("algorithm", "hyperparameters", "label", "model")
    }
    if config != replace(problem.config, **method):
        return None
    return replace(problem, config=config, model=starting_model(config, problem.splits.encoder))


def starting_model(config: RunConfig, encoder: Encoder | None) -> nn.Module:
    """Builds the model for `encoder`, with the weights that the seed or `start_from` gives it."""
    assert config.model is not None
    assert encoder is not None
    with seeded_for(weights_file(config.start_from) if config.start_from else None, config.seed):
        model = find_model(config.model, torch.Size(encoder.inputs.shape), encoder.outputs)
    if config.start_from:
        load_start(model, config.start_from, encoder)
    return model


def loss_for(classes: int | None) -> Loss:
    return F.mse_loss if classes is None else F.cross_entropy


def _with_own_tests(
    config: RunConfig, splits: data.Splits, validating: np.ndarray
) -> tuple[list[Pair], list[Pair] | None]:
    """Returns each client's training set, and its set for `client_test`.

    Held-out rows are partitioned together with the rest, so that a client is scored on examples
    like those that it trains on.
    """
    rows = np.arange(len(splits.train[1]))
    parts = _partition(config, splits, rows)
    testing = client_test_rows(config, splits)
    is_test, is_validation = (
        np.isin(rows, _without_gaps(config, splits, held)) for held in (testing, validating)
    )

    def each(chosen: np.ndarray) -> list[Pair]:
        return data.split(splits.train, [part[chosen[part]] for part in parts])

    clients = each(~np.isin(rows, np.concatenate([testing, validating])))
    if not config.evaluate_test:
        return clients, each(is_validation) if len(validating) else None
    if is_test.any():
        return clients, each(is_test)
    assert splits.owners is not None
    return clients, data.split(splits.test, rows_by_owner(splits.owners.test, len(parts)))


def client_test_rows(config: RunConfig, splits: data.Splits) -> np.ndarray:
    """Returns the rows of the training set that are held out for `client_test`.

    They do not depend on the seed, so no tuning trial has trained on them.
    """
    has_own = splits.owners is not None and config.partition in (None, "natural")
    if has_own and config.client_test_share is not None:
        raise InputError("These clients have test examples already: leave out client_test_share.")
    if has_own or not config.client_test:
        return np.arange(0)
    share = config.client_test_share or _CLIENT_TEST_SHARE
    rows = np.flatnonzero(held_out(len(splits.train[1]), share))
    if not len(rows := _ends_of_texts(config, splits, rows, share, np.arange(0))):
        raise InputError("The text is too short to hold out test windows for each client.")
    return rows


def validation_rows(config: RunConfig, splits: data.Splits) -> np.ndarray:
    """Returns the rows of the training set that are held out for validation."""
    share, size = config.validation_share, len(splits.train[1])
    if not share:
        return np.arange(0)
    if splits.owners is None:
        rows = generator(config.seed, Purpose.VALIDATION).permutation(size)[: round(share * size)]
    else:
        rows = _holdout(config).validation_rows(splits.owners, share, config.seed)
    rows = _ends_of_texts(config, splits, rows, share, client_test_rows(config, splits))
    if not len(rows) and config.data_version > 1:
        raise InputError(
            f"There are too few examples to hold out a share of {share:g} for validation."
        )
    return rows


def _ends_of_texts(
    config: RunConfig, splits: data.Splits, rows: np.ndarray, share: float, taken: np.ndarray
) -> np.ndarray:
    """Returns `rows`, except that running text holds out the end of each passage instead.

    The end consists of the last windows that are not `taken`, and a gap before them.

    Windows chosen at random would overlap training windows, and so flatter the model.
    """
    if not (passages := _holdout(config).passages(splits)):
        return rows
    every, gap = np.arange(len(splits.train[1])), splits.train[0].shape[1]
    is_held, is_free = np.isin(every, rows), ~np.isin(every, taken)
    for passage in passages:
        free, count = passage[is_free[passage]], round(share * len(passage))
        is_held[passage] = False
        if count and count + gap < len(free):
            is_held[free[-count - gap :]] = True
    return np.flatnonzero(is_held)


def _without_gaps(config: RunConfig, splits: data.Splits, held: np.ndarray) -> np.ndarray:
    """Returns the held-out rows that may be scored.

    This leaves out the first held-out windows of each passage, which overlap the training text.
    """
    if not (len(held) and (passages := _holdout(config).passages(splits))):
        return held
    is_held = np.isin(np.arange(len(splits.train[1])), held)
    for passage in passages:
        is_held[passage[is_held[passage]][: splits.train[0].shape[1]]] = False
    return np.flatnonzero(is_held)


def completed(config: RunConfig, splits: data.Splits) -> RunConfig:
    """Returns `config` with defaults for the model, partition and clients that suit the data."""
    by_label = splits.classes is not None and splits.train[1].dim() == 1
    is_text = splits.model == "lstm"  # A partition by the next character would mean nothing.
    is_skewed = by_label and not is_text and not protects_examples(config)
    fallback = "natural" if splits.owners else "dirichlet" if is_skewed else "iid"
    partition: Any = config.partition or fallback
    clients = config.clients
    if partition == "natural":
        if splits.owners is None:
            raise InputError("This data has no natural clients. A table needs --client-column.")
        if clients not in (None, count := len(splits.owners.names)):
            raise InputError(
                f"This data has {count} clients of its own, so clients cannot be {clients}. Set "
                "max_clients to keep fewer, or partition to deal the examples out anew."
            )
        clients = count
    elif protects_examples(config):
        if partition != "iid":
            raise InputError(
                f"In the {partition} partition, one example's class changes where the others go, "
                "which privacy_unit=example would not cover. Leave out partition."
            )
    elif splits.owners is not None and _is_private(config):
        raise InputError(
            f"The {partition} partition would spread each client's examples over many, and a "
            "private run protects only one at a time. Leave out partition."
        )
    elif partition != "iid" and not by_label:
        raise InputError(f"The {partition} partition needs classes. Use partition=iid.")
    clients = _DEFAULT_CLIENTS if clients is None else clients
    model = config.model or splits.model
    return replace(config, model=model, partition=partition, clients=clients)


def _partition(config: RunConfig, splits: data.Splits, kept: np.ndarray) -> list[np.ndarray]:
    assert config.clients is not None
    labels = splits.train[1][kept]
    if config.partition == "natural":
        assert splits.owners is not None
        return rows_by_owner(splits.owners.train[kept], config.clients)
    if config.partition == "dirichlet":
        return data.dirichlet(labels, config.clients, config.dirichlet_alpha, seed=config.seed)
    if config.partition == "dirichlet-by-class":
        return data.dirichlet_by_class(labels, config.clients, config.dirichlet_alpha, config.seed)
    if config.partition == "shards":
        return data.shards(labels, config.clients, config.shards_per_client, seed=config.seed)
    return data.iid(kept, config.clients, seed=config.seed)
