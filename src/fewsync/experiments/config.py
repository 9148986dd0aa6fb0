"""The description of a run. A TOML file and the command's flags fill in the same one."""

import re
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

import fewsync.migration as migration
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.algorithms.interface import Algorithm, has_client_models
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.settings import checked
from fewsync.core.version import FORMAT, __version__, check_format
from fewsync.data.options import encodings_as_text
from fewsync.engines.choice import EngineName
from fewsync.experiments.protection import aggregator_of, attack_of, privacy_of
from fewsync.experiments.user_code import find_algorithm
from fewsync.rounds.compress import Compression
from fewsync.runs.files import MODEL
from fewsync.simulation.options import LocalWork, RoundCount

Model = TypeVar("Model", bound=BaseModel)

_LARGEST_FILE = 1 << 20

# The setting hides a deprecated method of pydantic's, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "schema" .*shadows', UserWarning)


class RunConfig(BaseModel):
    """Types are checked here. Ranges are checked by whatever takes the value."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    format_version: int = FORMAT

    label: str | None = Field(None, description="The method's name in reports.")
    recipe: str | None = None

    dataset: str | None = Field(None, description="A data set's name. Else digits.")
    data: str | None = Field(None, description="Your copy of that set, or else your own data.")
    target: str | None = Field(None, description="Your own data: the column to predict.")
    client_column: str | None = Field(None, description="Your own data: who holds each row.")
    ignore: list[str] = Field([], description="Your own data: columns to leave out.")
    task: Literal["classification", "regression"] | None = Field(
        None, description="Your own data: classification or regression."
    )
    sheet: str | None = Field(None, description="Your own data: the workbook's sheet, by name.")
    encoding: str | None = Field(
        None, description="Your own data: such as cp1252, or cork.csv=cp1252. Else UTF-8."
    )
    header: bool = Field(True, description="Your own data: false if the first row is data.")
    schema: str | None = Field(  # type: ignore[assignment]
        None, description="Your own data: a file of its scales and categories. See fewsync schema."
    )
    data_version: Literal[1, 2] = 2
    """1 for a migrated run, which keeps the rows that it had."""
    test_share: float | None = Field(None, description="Your own data: the share to test on.")
    max_clients: int | None = Field(None, description="Keep this many of the natural clients.")
    partition: Literal["natural", "dirichlet", "iid", "shards"] | None = Field(
        None, description="natural, dirichlet, iid or shards. Else the first that applies."
    )
    clients: int | None = Field(None, description="How many share the data. Else 20.")
    dirichlet_alpha: float = Field(0.3, description="Smaller gives clients fewer classes.")
    shards_per_client: int = Field(2, description="For the shards partition.")
    validation_share: float = Field(
        0.0, ge=0, lt=1, description="The share of the training data held out."
    )
    augment: bool = Field(False, description="Flip and crop training images at random.")
    crop_padding: int = Field(4, description="Pixels of padding before a crop.")

    model: str | None = Field(None, description="A name or module:function. Else the data set's.")
    start_from: str | None = Field(None, description="A run, or a .safetensors file of weights.")
    algorithm: str = Field("fedadamom", description="A name or module:object.")
    hyperparameters: dict[str, Any] = Field({}, description="The algorithm's, such as lr.")

    rounds: int = Field(100, description="The round to stop at.")
    clients_per_round: int | None = Field(None, description="The cohort. Else every client.")
    local_epochs: int | None = Field(None, description="Passes over a client's data. Else 1.")
    local_steps: int | None = Field(None, description="Steps a round, in place of epochs.")
    batch_size: int | Literal["full"] = Field(50, description='A number, or "full".')
    drop_last: bool = Field(False, description="Leave out the short batch that ends a pass.")
    weighting: Literal["examples", "uniform"] = Field(
        "examples", description="How clients count in the mean: by their examples, or uniform."
    )
    lr_decay: float = Field(1.0, description="The factor on the workers' rate each round.")
    drop_rate: float = Field(0.0, description="The chance that a client never reports back.")
    compression: Compression | None = Field(None, description="bf16 or int8 uploads.")

    privacy_epsilon: float | None = Field(None, description="The ε to reach at the last round.")
    privacy_noise_multiplier: float | None = Field(None, description="In place of that ε.")
    privacy_clip: float | None = Field(None, description="The bound on an upload's norm. Else 1.")
    privacy_delta: float | None = Field(None, description="Else 1e-5.")
    privacy_adaptive: bool | None = Field(None, description="The clip follows the median norm.")
    privacy_repeatable: bool | None = Field(
        None, description="Draw the noise from the seed, for a study. Such a run is not private."
    )
    aggregator: str | None = Field(
        None, description="mean, median, trimmed-mean, krum, geometric-median or module:object."
    )
    aggregator_bucket: int | None = Field(None, description="First average groups of this many.")
    aggregator_share: float | None = Field(None, description="trimmed-mean: each end's. Else 0.2.")
    aggregator_faulty: int | None = Field(None, description="krum: how many may be hostile.")
    aggregator_keep: int | None = Field(None, description="krum: how many to average. Else 1.")
    attack: Literal["label-flip", "sign-flip", "little-is-enough", "mimic"] | None = Field(
        None, description="label-flip, sign-flip, little-is-enough or mimic."
    )
    attack_clients: int | list[int] | None = Field(None, description="The first so many, or which.")
    attack_scale: float | None = Field(None, description="sign-flip: the factor. Else 1.")
    attack_z: float | None = Field(None, description="little-is-enough: the deviations.")
    personal: list[str] | None = Field(None, description="Tensors that clients keep, as head.*")
    client_test: bool | None = Field(None, description="Score clients on examples of their own.")
    client_test_share: float | None = Field(
        None, gt=0, lt=1, description="The share held out for that. Else 0.2."
    )
    finetune_epochs: int | None = Field(None, description="Passes before a client is scored.")
    finetune_lr: float | None = Field(None, description="Their rate. Else lr.")

    eval_every: int = Field(1, description="Rounds between evaluations.")
    evaluate_test: bool = Field(True, description="False leaves the test set untouched.")
    patience: int | None = Field(None, description="Evaluations without gain before stopping.")
    diagnostics: bool = Field(False, description="Record drift, clipping and momentum.")
    seed: int = Field(0, description="Decides the partition, the weights and every draw.")

    engine: EngineName = Field("auto", description=f"One of {', '.join(get_args(EngineName))}.")
    workers: int | Literal["auto"] = Field("auto", description="Cores or GPUs to use.")
    memory_budget: int | None = Field(None, description="Bytes for the clients at work.")
    device: str = Field("cpu", description="cpu, cuda or cuda:N.")
    autocast: bool = Field(False, description="Compute in bfloat16.")
    checkpoint_every: int | None = Field(None, description="In rounds. Else every 30 seconds.")
    tensorboard: bool = Field(False, description="Stream metrics to the run's tensorboard/.")
    out: str | None = Field(None, description="The run's folder. Else a new one under runs/.")

    @field_validator("personal", mode="before")
    @classmethod
    def _as_patterns(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator("ignore", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return names_in(value) if isinstance(value, str) else value

    @field_validator("label", "target", "client_column", "sheet", "encoding", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value  # such as a column called 2024

    @field_validator("encoding", mode="before")
    @classmethod
    def _as_one_text(cls, value: Any) -> Any:
        return encodings_as_text(value)

    def located(self) -> "RunConfig":
        """With absolute paths, so that it means the same from any folder."""
        return self.model_copy(update=anchored(self.model_dump(exclude={"out"}), Path.cwd()))

    def build_algorithm(self) -> Algorithm:
        return find_algorithm(self.algorithm, self.hyperparameters)

    def to_toml(self) -> str:
        """Complete, so that a later change of a default cannot change this run."""
        values = self.model_dump(exclude={"out"}, exclude_none=True)
        if self.algorithm in ALGORITHMS:
            algorithm = self.build_algorithm()
            every = {field.name: getattr(algorithm, field.name) for field in fields(algorithm)}
            values["hyperparameters"] = {n: v for n, v in every.items() if v is not None}
        header = f"# Written by fewsync {__version__}. Run it again with: fewsync run FILE\n"
        return header + tomli_w.dumps(values)


_SUBJECTS = ("privacy", "aggregator", "attack", "personal", "client_test", "finetune", "start_from")
YIELDING = frozenset(name for name in RunConfig.model_fields if name.startswith(_SUBJECTS))
"""An algorithm's setting of such a name is the algorithm's, as it was before the command had one.

They all default to None, which is never written, so that no default reaches an algorithm.
"""


def read_file(path: Path) -> dict[str, Any]:
    """The settings in a TOML file. Paths in it count from the file's own folder."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is over 1 MiB, so it is no configuration file.")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    if isinstance(version := values.get("format_version"), int):
        check_format(version, path)
    return anchored(migration.settings(values), path.parent)


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`values`, with the paths among them counted from `folder`."""

    def placed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return anchored(value, folder)
        if isinstance(value, list):
            return [placed(key, each) for each in value]
        if not isinstance(value, str) or value.startswith("hf:"):
            return value
        is_code = key in ("model", "algorithm", "algorithms", "aggregator") and ".py:" in value
        # Not any text, since an algorithm may have a setting of this name.
        is_weights = key == "start_from" and _holds_weights(folder / Path(value).expanduser())
        is_path = is_code or is_weights or key in ("data", "schema", "out")
        return str(folder / Path(value).expanduser()) if is_path else value

    return {key: placed(key, value) for key, value in values.items()}


def _holds_weights(path: Path) -> bool:
    return path.suffix == ".safetensors" or (path / MODEL).is_file()


def names_in(text: str) -> list[str]:
    """A list as people type it: ``a,b``, ``a, b`` or ``[a, b]``."""
    return [name.strip() for name in text.strip("[]").split(",") if name.strip()]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """``KEY=VALUE`` pairs. A value is TOML, or else plain text; ``none`` unsets a key."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as lr=0.05, not {assignment!r}.")
        values[key.removeprefix("hyperparameters.")] = _typed(text)
    return values


def _typed(text: str) -> Any:
    words = {"none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (int, float, lambda text: tomllib.loads(f"value = {text}")["value"]):
        try:
            return parse(text)
        except ValueError:
            continue
    is_list = text.startswith("[") and text.endswith("]")  # but no TOML, as in [.1, .3] or [a, b]
    return [_typed(item) for item in names_in(text)] if is_list else text


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Layers of settings as one flat dict, the last winning."""
    values: dict[str, Any] = {}
    for layer in layers:
        flat = {key.replace("-", "_"): value for key, value in layer.items()}
        if isinstance(flat.get("hyperparameters"), dict):
            flat |= flat.pop("hyperparameters")
        # Steps and epochs are two ways to say one thing, so a later one replaces an earlier.
        if len(given := {"local_steps", "local_epochs"} & set(flat)) == 1:
            values.pop(({"local_steps", "local_epochs"} - given).pop(), None)
        values |= flat
    return values


def validated(kind: type[Model], values: Mapping[str, Any]) -> Model:
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "literal_error":
            choices = re.findall(r"'(\w+)'", problem["ctx"]["expected"])
            raise unknown_name(name, str(problem["input"]), choices) from error
        message = problem["msg"].removeprefix("Input ")
        raise InputError(f"{name} {message}, not {problem['input']!r}.") from error


def resolve(*layers: Mapping[str, Any]) -> RunConfig:
    """Merge layers of settings, the last winning. A hyperparameter may stand among the others."""
    values = merged(*layers)
    reference = values.get("algorithm")
    own = RunConfig.model_fields.keys() - (claimed_by(reference) if type(reference) is str else ())
    hyperparameters = {name: values.pop(name) for name in list(values) if name not in own}
    values.setdefault(
        "hyperparameters", {n: v for n, v in hyperparameters.items() if v is not None}
    )
    if values.get("dataset") is None and values.get("data") is None:
        values["dataset"] = "digits"
    config = validated(RunConfig, values)
    # Plans and time estimates use these before a simulation can check them.
    checked("rounds", config.rounds, RoundCount)
    checked("local_epochs", config.local_epochs, LocalWork | None)
    checked("local_steps", config.local_steps, LocalWork | None)

    known = [field.name for field in fields(find_algorithm(config.algorithm, {}))]
    for key in hyperparameters:
        if key not in known:
            raise _unknown_key(key, config.algorithm, known)
    for build in (privacy_of, aggregator_of, attack_of):
        build(config)  # for its checks
    is_personal = config.personal or config.finetune_epochs or config.client_test_share
    if (has_client_models(config.build_algorithm()) or is_personal) and config.client_test is None:
        return config.model_copy(update={"client_test": True})
    return config


def claimed_by(algorithm: str) -> frozenset[str]:
    return YIELDING & {field.name for field in fields(find_algorithm(algorithm, {}))}


def _unknown_key(key: str, algorithm: str, known: list[str]) -> InputError:
    if key == "alpha":
        return InputError(f"{algorithm} has no alpha. Did you mean 'dirichlet_alpha'?")
    if any(key == field.name for cls in ALGORITHMS.values() for field in fields(cls)):
        return InputError(f"{algorithm} has no {key}. It takes: {', '.join(known)}.")
    return unknown_name("setting", key, [*RunConfig.model_fields, *known])
