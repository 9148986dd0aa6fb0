"""The settings of a run, and the algorithm, privacy, aggregator and attack that they describe.

A TOML file and the command's flags fill in the same `RunConfig`, through `resolving`.
"""

import warnings
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, get_args

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, field_validator

from fewsync import robust
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.version import FORMAT, __version__
from fewsync.data.options import encodings_as_text
from fewsync.engines.choice import EngineName
from fewsync.experiments.user_code import find_algorithm, imported
from fewsync.experiments.variants import with_settings
from fewsync.robust.aggregators import RobustRule, as_aggregator
from fewsync.robust.attacks import Attack
from fewsync.rounds.compress import Compression
from fewsync.rounds.privacy import Privacy
from fewsync.runs.files import MODEL

# The `schema` setting hides a deprecated method of pydantic's, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "schema" .*shadows', UserWarning)

RULES: dict[str, type[RobustRule]] = {
    "median": robust.Median,
    "trimmed-mean": robust.TrimmedMean,
    "krum": robust.Krum,
    "geometric-median": robust.GeometricMedian,
}
ATTACKS: dict[str, type[Attack]] = {
    "label-flip": robust.LabelFlip,
    "sign-flip": robust.SignFlip,
    "little-is-enough": robust.LittleIsEnough,
    "mimic": robust.Mimic,
}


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


def privacy_of(config: RunConfig) -> Privacy | None:
    """Returns the `Privacy` that the `privacy_*` settings describe, or None if none is set."""
    given = _under("privacy", config)
    if given and ("epsilon" in given) == ("noise_multiplier" in given):
        raise InputError(
            "Privacy needs either privacy_epsilon or privacy_noise_multiplier, and not both."
        )
    return Privacy(**given) if given else None


def aggregator_of(config: RunConfig) -> RobustRule | None:
    """Returns the robust aggregator that the settings describe, or None for the mean."""
    name, given = config.aggregator or "mean", _under("aggregator", config)
    if name == "mean":
        _check_takes(None, "aggregator", name, given)
        return None
    if ":" not in name and name not in RULES:
        raise unknown_name("aggregator", name, ["mean", *RULES])
    found = RULES.get(name) or imported(name)
    if isinstance(found, type) and issubclass(found, RobustRule):
        _check_takes(found, "aggregator", name, given)
        return found(**given)
    if (rule := as_aggregator(found)) is None:
        raise InputError(f"{name} is None, and so no aggregator.")
    held = {setting.name: None for setting in fields(rule)}
    _check_takes(type(rule), "aggregator", name, held | given)
    return with_settings(rule, given)


def attack_of(config: RunConfig) -> Attack | None:
    """Returns the attack that the settings describe, or None if there is no attack."""
    given = _under("attack", config)
    _check_takes(ATTACKS.get(config.attack or ""), "attack", config.attack or "none", given)
    if config.attack is None:
        return None
    if isinstance(count := given["clients"], int):
        if not 0 <= count <= (config.clients or 10**6):
            raise InputError(f"attack_clients must be from 0 to all the clients, not {count}.")
        given["clients"] = range(count)
    return ATTACKS[config.attack](**given)


def with_noise_fixed(config: RunConfig) -> RunConfig:
    """Returns `config` with its target ε replaced by the noise multiplier of the full run.

    A shorter run, such as a trial, then has the same noise as the run that it stands in for.
    """
    privacy, clients = privacy_of(config), config.clients
    if privacy is None:
        return config
    assert clients is not None
    if not 0 < (cohort := config.clients_per_round or clients) <= clients:
        return config  # The run will refuse it.
    multiplier = privacy.multiplier(cohort / clients, config.rounds)
    return config.model_copy(
        update={"privacy_epsilon": None, "privacy_noise_multiplier": multiplier}
    )


def _under(subject: str, config: RunConfig) -> dict[str, Any]:
    start = f"{subject}_"
    return {n.removeprefix(start): v for n, v in config if n.startswith(start) and v is not None}


def _check_takes(cls: type | None, subject: str, name: str, given: Mapping[str, Any]) -> None:
    settings = fields(cls) if cls else ()
    for key in given.keys() - {setting.name for setting in settings}:
        raise InputError(f"{subject} is {name}, which has no {subject}_{key}.")
    for setting in settings:
        is_needed = setting.default is MISSING and setting.default_factory is MISSING
        if is_needed and setting.name not in given:
            raise InputError(f"{subject} is {name}, which needs {subject}_{setting.name}.")
