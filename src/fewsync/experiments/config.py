"""The settings of a run. A TOML file and the command's flags fill in the same `RunConfig`."""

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

_MAX_FILE_BYTES = 1 << 20

# The `schema` setting hides a deprecated method of pydantic's, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "schema" .*shadows', UserWarning)


class RunConfig(BaseModel):
    """Every setting of a run. `fewsync list` prints the descriptions.

    This class checks the types. Most ranges are checked by the code that uses the value.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    format_version: int = FORMAT

    label: str | None = Field(None, description="The method's name in reports.")
    recipe: str | None = None

    dataset: str | None = Field(
        None,
        description="The name of a built-in data set. If neither dataset nor data is set, the run "
        "uses digits.",
    )
    data: str | None = Field(
        None,
        description="The path of your own data. With dataset, it is the path of your local copy "
        "of that data set.",
    )
    target: str | None = Field(None, description="The column to predict, in your own data.")
    client_column: str | None = Field(
        None, description="The column of your own data that says which client holds each row."
    )
    ignore: list[str] = Field([], description="The columns of your own data to leave out.")
    task: Literal["classification", "regression"] | None = Field(
        None,
        description="Whether your own data is for classification or regression. By default, this "
        "is guessed from the target.",
    )
    sheet: str | None = Field(
        None, description="The name of the sheet to read, if your own data is a workbook."
    )
    encoding: str | None = Field(
        None,
        description="The text encoding of all your files, such as cp1252, or of one file, such as "
        "cork.csv=cp1252. The default is UTF-8.",
    )
    header: bool = Field(True, description="Whether the first row of your table names its columns.")
    schema: str | None = Field(  # type: ignore[assignment]
        None,
        description="A file that fixes the scales and categories of your own data. `fewsync "
        "schema` drafts one.",
    )
    data_version: Literal[1, 2] = 2
    """This is 1 for a run migrated from format 1, which keeps its old training and test rows."""
    test_share: float | None = Field(
        None,
        description="The share of your own data to hold out as the test set. The default is 0.2.",
    )
    max_clients: int | None = Field(
        None,
        description="Keep at most this many natural clients, which are the clients that the data "
        "itself names.",
    )
    partition: Literal["natural", "dirichlet", "iid", "shards"] | None = Field(
        None,
        description="How the data is split among clients: natural (the data's own clients), "
        "dirichlet, iid or shards. The default is the first of these that suits the "
        "data.",
    )
    clients: int | None = Field(
        None,
        description="The number of clients to split the data among. The default is 20, unless the "
        "partition is natural.",
    )
    dirichlet_alpha: float = Field(
        0.3,
        description="The concentration of the dirichlet partition. A smaller value gives each "
        "client fewer classes.",
    )
    shards_per_client: int = Field(
        2,
        description="How many shards of the examples, sorted by label, each client gets in the "
        "shards partition.",
    )
    validation_share: float = Field(
        0.0, ge=0, lt=1, description="The share of the training data to hold out for validation."
    )
    augment: bool = Field(False, description="Whether to flip and crop training images at random.")
    crop_padding: int = Field(
        4, description="The pixels of padding that augment adds before it crops an image."
    )

    model: str | None = Field(
        None,
        description="The name of a built-in model, or module:function for your own. By default, "
        "the data decides.",
    )
    start_from: str | None = Field(
        None, description="A run's folder, or a .safetensors file, that holds the initial weights."
    )
    algorithm: str = Field(
        "fedadamom", description="The name of a built-in algorithm, or module:object for your own."
    )
    hyperparameters: dict[str, Any] = Field(
        {}, description="A table of the algorithm's own settings, such as lr."
    )

    rounds: int = Field(100, description="The round to stop at, counted from the start of the run.")
    clients_per_round: int | None = Field(
        None, description="The number of clients that train in each round. By default, all do."
    )
    local_epochs: int | None = Field(
        None,
        description="The number of passes that a client makes over its data in a round. The "
        "default is 1.",
    )
    local_steps: int | None = Field(
        None,
        description="The number of steps that a client takes in a round. Give this or "
        "local_epochs, but not both.",
    )
    batch_size: int | Literal["full"] = Field(
        50, description='The number of examples in a batch, or "full" for all of a client\'s data.'
    )
    drop_last: bool = Field(
        False, description="Whether to leave out an epoch's last batch if it is incomplete."
    )
    weighting: Literal["examples", "uniform"] = Field(
        "examples",
        description="How clients count in the mean: by their number of `examples`, or all equally "
        "(`uniform`).",
    )
    lr_decay: float = Field(
        1.0, description="The clients' learning rate is multiplied by this factor after each round."
    )
    drop_rate: float = Field(
        0.0, description="The probability that a sampled client never reports back."
    )
    compression: Compression | None = Field(
        None,
        description="Compress the clients' uploads to bf16 or int8. By default, they are not "
        "compressed.",
    )

    privacy_epsilon: float | None = Field(
        None,
        description="Train with differential privacy, and choose the noise so that the last round "
        "reaches this ε.",
    )
    privacy_noise_multiplier: float | None = Field(
        None,
        description="The standard deviation of the privacy noise, as a multiple of privacy_clip. "
        "Give this or privacy_epsilon, but not both.",
    )
    privacy_clip: float | None = Field(
        None, description="A private run clips each client's upload to this norm. The default is 1."
    )
    privacy_delta: float | None = Field(
        None, description="The delta of the differential privacy guarantee. The default is 1e-5."
    )
    privacy_adaptive: bool | None = Field(
        None, description="Whether the clipping norm follows the median norm of the uploads."
    )
    privacy_repeatable: bool | None = Field(
        None,
        description="Whether to draw the noise from the seed, so that a study can be repeated. "
        "Such a run is not private.",
    )
    aggregator: str | None = Field(
        None,
        description="How the server combines the clients' updates: mean (the default), median, "
        "trimmed-mean, krum, geometric-median, or module:object for your own.",
    )
    aggregator_bucket: int | None = Field(
        None,
        description="Average the updates in random groups of this size before the robust "
        "aggregator combines them.",
    )
    aggregator_share: float | None = Field(
        None,
        description="The share of values that trimmed-mean drops at each end. The default is 0.2.",
    )
    aggregator_faulty: int | None = Field(
        None, description="The number of hostile updates that krum allows for."
    )
    aggregator_keep: int | None = Field(
        None, description="The number of updates that krum selects and averages. The default is 1."
    )
    attack: Literal["label-flip", "sign-flip", "little-is-enough", "mimic"] | None = Field(
        None,
        description="The attack that hostile clients make: label-flip, sign-flip, "
        "little-is-enough or mimic.",
    )
    attack_clients: int | list[int] | None = Field(
        None,
        description="The hostile clients: a list of their indices, or a number n for the first n "
        "clients.",
    )
    attack_scale: float | None = Field(
        None,
        description="Under sign-flip, a hostile client reverses its change and multiplies it by "
        "this factor. The default is 1.",
    )
    attack_z: float | None = Field(
        None,
        description="Under little-is-enough, hostile clients send the honest clients' mean, minus "
        "this many standard deviations.",
    )
    personal: list[str] | None = Field(
        None,
        description="Patterns for the names of the tensors that each client keeps to itself, such "
        'as "head.*".',
    )
    client_test: bool | None = Field(
        None, description="Whether to score each client's model on that client's own test examples."
    )
    client_test_share: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The share of the training examples to hold out for client_test. The default "
        "is 0.2.",
    )
    finetune_epochs: int | None = Field(
        None,
        description="The number of epochs for which a client fine-tunes the model on its own data "
        "before it is scored.",
    )
    finetune_lr: float | None = Field(
        None, description="The learning rate for fine-tuning. The default is the algorithm's lr."
    )

    eval_every: int = Field(1, description="The number of rounds between evaluations.")
    evaluate_test: bool = Field(
        True,
        description="Whether to evaluate on the test set. With false, no test score is computed.",
    )
    patience: int | None = Field(
        None, description="Stop early after this many evaluations without a lower validation loss."
    )
    diagnostics: bool = Field(
        False,
        description="Whether to add the clients' drift, and statistics of clipping and momentum, "
        "to the history.",
    )
    seed: int = Field(
        0,
        description="The seed for the partition, the initial weights and the random draws of "
        "training.",
    )

    engine: EngineName = Field(
        "auto",
        description=f"The engine that takes the clients' steps: {', '.join(get_args(EngineName))}.",
    )
    workers: int | Literal["auto"] = Field(
        "auto", description="The number of cores or GPUs that share a round's clients."
    )
    memory_budget: int | None = Field(
        None, description="The memory, in bytes, for the clients that train at the same time."
    )
    device: str = Field("cpu", description="The device to train on: cpu, cuda or cuda:N.")
    autocast: bool = Field(
        False, description="Whether to compute in bfloat16 wherever torch.autocast does."
    )
    checkpoint_every: int | None = Field(
        None,
        description="The number of rounds between checkpoints. By default, a checkpoint is saved "
        "every 30 seconds.",
    )
    tensorboard: bool = Field(
        False,
        description="Whether to write metrics to the run's tensorboard/ folder while it trains.",
    )
    out: str | None = Field(
        None, description="The run's folder. The default is a new folder under runs/."
    )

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
        """Returns a copy with absolute paths, which means the same in any working directory."""
        return self.model_copy(update=anchored(self.model_dump(exclude={"out"}), Path.cwd()))

    def build_algorithm(self) -> Algorithm:
        return find_algorithm(self.algorithm, self.hyperparameters)

    def to_toml(self) -> str:
        """Returns the settings as TOML, defaults included.

        A later change to a default then cannot change this run.
        """
        values = self.model_dump(exclude={"out"}, exclude_none=True)
        if self.algorithm in ALGORITHMS:
            algorithm = self.build_algorithm()
            every = {field.name: getattr(algorithm, field.name) for field in fields(algorithm)}
            values["hyperparameters"] = {n: v for n, v in every.items() if v is not None}
        header = f"# Written by fewsync {__version__}. Run it again with: fewsync run FILE\n"
        return header + tomli_w.dumps(values)


_SUBJECTS = ("privacy", "aggregator", "attack", "personal", "client_test", "finetune", "start_from")
YIELDING = frozenset(name for name in RunConfig.model_fields if name.startswith(_SUBJECTS))
"""The settings whose names the command yields to an algorithm that has a field of that name.

Users' algorithms could have these names before the command did. The settings all default to None,
which is never stored, so none of the command's defaults reaches an algorithm.
"""


def read_file(path: Path) -> dict[str, Any]:
    """Returns the settings in a TOML file. Paths in the file are relative to the file's folder."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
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
    """Returns `values`, with each relative path among them joined to `folder`."""

    def placed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return anchored(value, folder)
        if isinstance(value, list):
            return [placed(key, each) for each in value]
        if not isinstance(value, str) or value.startswith("hf:"):
            return value
        is_code = key in ("model", "algorithm", "algorithms", "aggregator") and ".py:" in value
        # Treat it as a path only if it holds weights, since an algorithm may also have a setting
        # called `start_from`.
        is_weights = key == "start_from" and _holds_weights(folder / Path(value).expanduser())
        is_path = is_code or is_weights or key in ("data", "schema", "out")
        return str(folder / Path(value).expanduser()) if is_path else value

    return {key: placed(key, value) for key, value in values.items()}


def _holds_weights(path: Path) -> bool:
    return path.suffix == ".safetensors" or (path / MODEL).is_file()


def names_in(text: str) -> list[str]:
    """Splits a list that was typed as ``a,b``, ``a, b`` or ``[a, b]``."""
    return [name.strip() for name in text.strip("[]").split(",") if name.strip()]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses ``KEY=VALUE`` pairs into a dict.

    A value is read as TOML if possible, and otherwise as plain text. The value ``none`` unsets a
    key.
    """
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
    """Merges layers of settings into one flat dict. A later layer overrides an earlier one."""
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
    """Builds the pydantic model `kind` from `values`, or raises a readable `InputError`."""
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
    """Merges layers of settings into a checked `RunConfig`.

    A later layer overrides an earlier one. A key that is not a setting of the command is taken as a
    hyperparameter of the algorithm.
    """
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
    """Returns the names in `YIELDING` that the algorithm uses for its own settings."""
    return YIELDING & {field.name for field in fields(find_algorithm(algorithm, {}))}


def _unknown_key(key: str, algorithm: str, known: list[str]) -> InputError:
    if key == "alpha":
        return InputError(f"{algorithm} has no alpha. Did you mean 'dirichlet_alpha'?")
    if any(key == field.name for cls in ALGORITHMS.values() for field in fields(cls)):
        return InputError(f"{algorithm} has no {key}. It takes: {', '.join(known)}.")
    return unknown_name("setting", key, [*RunConfig.model_fields, *known])
