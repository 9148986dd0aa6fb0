"""The settings that the command adds to those of training, and the settings of a comparison.

A field that is added here becomes a key of the TOML file and of `--set`, and a row of `fewsync
list`. This module must not import torch, since the command's help reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from fewsync.core.declarations import Help, built, text
from fewsync.core.errors import InputError
from fewsync.core.settings import Decay, Parsed, Range, Settings
from fewsync.core.version import FORMAT
from fewsync.runs.files import MODEL
from fewsync.simulation.training import RoundCount, Training

_TEXT = Parsed(text)
_GOALS = {"validation_loss": "min", "validation_accuracy": "max"}

PARTS = ("privacy", "sampler", "aggregator", "attack", "lora")
"""The arguments of `simulate` that are objects. The key `privacy_clip` sets a field of one."""
NAMING_CODE = ("model", "algorithm", "aggregator", "sampler")
"""The settings whose value may be the user's own code, as ``module:object``."""
YIELDING = (*PARTS, "personal", "client_test", "finetune", "start_from")
"""A setting whose name starts with one of these belongs to the algorithm, if that has such a field.

The defaults of these settings are never stored, so none of them can reach an algorithm.
"""


def names_in(text: str) -> list[str]:
    """Splits a list that was typed as ``a,b``, ``a, b`` or ``[a, b]``."""
    return [name.strip() for name in text.strip("[]").split(",") if name.strip()]


def _names(name: str, value: Any) -> list[str]:
    names = names_in(value) if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
        raise InputError(f'{name} must be a list of names, such as ["a", "b"], not {value!r}.')
    return names


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a table of settings, not {value!r}.")
    return value


@dataclass(frozen=True, kw_only=True)
class OwnData(Settings):
    """The settings that say how the user's own data is read. A built-in data set takes none."""

    target: Annotated[
        str | None, _TEXT, Help("The column of your own data to predict.", flag="COLUMN")
    ] = None
    client_column: Annotated[
        str | None,
        _TEXT,
        Help("The column of your own data that says which client holds each row.", flag="COLUMN"),
    ] = None
    ignore: Annotated[
        list[str], Parsed(_names), Help("The columns of your own data to leave out.")
    ] = field(default_factory=list)
    task: Annotated[
        Literal["classification", "regression"] | None,
        Help(
            "Whether your own data is for classification or regression. By default, this is "
            "guessed from the target.",
            flag="NAME",
        ),
    ] = None
    sheet: Annotated[
        str | None, _TEXT, Help("The sheet to read, if the file is a workbook.", flag="NAME")
    ] = None
    encoding: Annotated[
        str | None,
        _TEXT,
        Help(
            "The text encoding of all your files, such as cp1252, or of one file, such as "
            "cork.csv=cp1252. The default is UTF-8.",
            flag="NAME",
        ),
    ] = None
    header: Annotated[
        bool, Help("Whether the first row of your table names its columns.", flag="")
    ] = True
    schema: Annotated[
        str | None,
        _TEXT,
        Help(
            "A file that fixes the scales and categories of your own data. `fewsync schema` "
            "drafts one.",
            free_on_resume=True,
        ),
    ] = None
    test_share: Annotated[
        float | None,
        Help("The share of your own data to hold out as the test set. The default is 0.2."),
    ] = None
    data_version: Annotated[int, Range(1, 2, "[]")] = 2
    """This is 1 for a run migrated from format 1, which keeps its old training and test rows."""


@dataclass(frozen=True, kw_only=True)
class RunConfig(Training, OwnData):
    """Every setting of a run that the command makes."""

    dataset: Annotated[
        str | None,
        _TEXT,
        Help(
            "The name of a built-in data set. If you give neither dataset nor data, the run uses "
            "digits.",
            flag="NAME",
        ),
    ] = None
    data: Annotated[
        str | None,
        _TEXT,
        Help(
            "The file or folder of your own data. With dataset, it is your local copy of that "
            "data set.",
            flag="PATH",
            free_on_resume=True,
        ),
    ] = None
    max_clients: Annotated[
        int | None,
        Help(
            "Keep at most this many natural clients, which are the clients that the data itself "
            "names."
        ),
    ] = None
    partition: Annotated[
        Literal["natural", "dirichlet", "dirichlet-by-class", "iid", "shards"] | None,
        Help(
            "How the data is split among clients: natural (the data's own clients), dirichlet "
            "(clients of equal sizes), iid, shards or dirichlet-by-class (clients of unequal "
            "sizes, as in NIID-Bench). The default is the first of these that suits the data."
        ),
    ] = None
    clients: Annotated[
        int | None,
        Help(
            "The number of clients to split the data among. By default, the data keeps its own "
            "clients, or is split among 20 if it has none.",
            flag="N",
        ),
    ] = None
    dirichlet_alpha: Annotated[
        float,
        Help(
            "The concentration of the dirichlet and dirichlet-by-class partitions. A smaller value "
            "gives each client fewer classes."
        ),
    ] = 0.3
    shards_per_client: Annotated[
        int,
        Help(
            "How many shards of the examples, sorted by label, each client gets in the shards "
            "partition."
        ),
    ] = 2
    validation_share: Annotated[
        Decay, Help("The share of the training data to hold out for validation.")
    ] = 0.0
    client_test: Annotated[
        bool | None, Help("Whether to score each client's model on that client's own examples.")
    ] = None
    client_test_share: Annotated[
        Annotated[float, Range(0, 1, "()")] | None,
        Help("The share of the training examples to hold out for client_test. The default is 0.2."),
    ] = None
    evaluate_test: Annotated[
        bool, Help("Whether to evaluate on the test set. With false, no test score is computed.")
    ] = True
    augment: Annotated[bool, Help("Whether to flip and crop training images at random.")] = False
    crop_padding: Annotated[
        int, Help("The pixels of padding that augment adds before it crops an image.")
    ] = 4

    model: Annotated[
        str | None,
        _TEXT,
        Help(
            "The name of a built-in model, or module:function for a function that builds your "
            "own. By default, the data decides.",
            flag="NAME",
        ),
    ] = None
    start_from: Annotated[
        str | None,
        _TEXT,
        Help("A run's folder, or a .safetensors file, that holds the initial weights."),
    ] = None
    algorithm: Annotated[
        str,
        _TEXT,
        Help(
            "The name of a built-in algorithm, or module:object for your own.",
            flag="NAME",
            per_method=True,
        ),
    ] = "fedadamom"
    hyperparameters: Annotated[
        dict[str, Any], Parsed(_table), Help("A table of the algorithm's own settings, such as lr.")
    ] = field(default_factory=dict)
    sampler: Annotated[
        str | None,
        _TEXT,
        Help(
            "How each round's cohort is chosen: uniform (the default), power-of-choice, or "
            "module:object for your own.",
            per_method=True,
        ),
    ] = None
    aggregator: Annotated[
        str | None,
        _TEXT,
        Help(
            "How the server combines the clients' updates: mean (the default), median, "
            "trimmed-mean, krum, geometric-median, or module:object for your own.",
            per_method=True,
        ),
    ] = None
    attack: Annotated[
        str | None,
        _TEXT,
        Help(
            "The attack that hostile clients make: label-flip, sign-flip, little-is-enough or "
            "mimic. Set attack_clients to their indices, or to a number n for the first n clients."
        ),
    ] = None
    lora: Annotated[
        str | None,
        _TEXT,
        Help(
            "How the server combines the LoRA factors of a peft model: ffa, fedsa, fedex or flex. "
            "By default, the two factors are averaged separately.",
            per_method=True,
        ),
    ] = None
    parts: dict[str, Any] = field(default_factory=dict)
    """The settings of the `PARTS`, under keys such as `privacy_clip`."""

    device: Annotated[
        str,
        _TEXT,
        Help("The device to train on: cpu, cuda or cuda:N.", flag="NAME", free_on_resume=True),
    ] = "cpu"
    tensorboard: Annotated[
        bool,
        Help(
            "Whether to write metrics to the run's tensorboard/ folder while it trains.",
            free_on_resume=True,
        ),
    ] = False
    out: Annotated[
        str | None,
        _TEXT,
        Help("The folder for the results. The default is a new folder under runs/.", flag="DIR"),
    ] = None
    label: Annotated[str | None, _TEXT, Help("The method's name in reports.")] = None
    recipe: Annotated[str | None, _TEXT] = None
    format_version: int = FORMAT

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.personal, str):  # Brackets belong to the patterns, so keep them.
            vars(self)["personal"] = [part.strip() for part in self.personal.split(",")]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Builds a configuration from flat settings, in which None means the default."""
        parts = {n: value for n, value in settings.items() if is_of_part(n) and value is not None}
        own = {name: value for name, value in settings.items() if not is_of_part(name)}
        return built(cls, own | {"parts": parts})

    def as_written(self) -> dict[str, Any]:
        """Returns the flat settings that `of` takes, without those that are unset."""
        values = {"format_version": FORMAT} | vars(self) | self.parts
        unset = {f.name: f.default for f in fields(self) if f.name.startswith(YIELDING)}
        return {n: v for n, v in values.items() if n != "parts" and v not in (None, unset.get(n))}

    def located(self) -> Self:
        """Returns a copy with absolute paths, which means the same in any working directory."""
        return self.of(anchored(self.as_written(), Path.cwd()) | {"out": self.out})


@dataclass(frozen=True, kw_only=True)
class Tuning(Settings):
    """The settings of tuning, which are the same for every method of a comparison."""

    trials: Annotated[
        int,
        Range(0, 10_000, "[]"),
        Help(
            "The number of tuning runs for each method, up to 10,000. With 0, nothing is tuned. "
            "If you list the values to search and leave this out, each combination gets a trial.",
            flag="N",
        ),
    ] = 15
    search: Annotated[
        Literal["grid", "random"],
        Help(
            'How tuning chooses the values to try. Unless you give values to search, "grid" starts '
            "at the defaults, and multiplies or divides them by up to √10 at each step, moving "
            'towards the best trial so far. "random" draws half of the trials as a Latin '
            'hypercube, and then continues as "grid" does. If you give your own ranges, "random" '
            "draws all of the trials from them.",
            flag="NAME",
        ),
    ] = "grid"
    tuning_rounds: Annotated[
        RoundCount,
        Help(
            "The number of rounds in each trial. If you leave this out, a trial is never longer "
            "than a final run. Short trials favour high learning rates."
        ),
    ] = 100
    confirm_rounds: Annotated[
        int,
        Range(0, 10**9, "[]"),
        Help(
            "The number of rounds for which the best three trials run again, on another seed, to "
            "decide the winner. If you leave this out, they run three times as long as a trial, "
            "but no longer than a final run. With 0, the best trial wins at once."
        ),
    ] = 300
    stop_trials: Annotated[
        bool,
        Help("Whether to stop a trial that learns over four times as slowly as the best so far."),
    ] = True
    tuning_share: Annotated[
        float,
        Range(0, 1, "()"),
        Help(
            "The share of the training examples that is held out to score the trials. The final "
            "runs train on all of the examples."
        ),
    ] = 0.1
    tuning_measure: Annotated[
        str,
        _TEXT,
        Help(
            'The score that picks the best trial: "validation_loss", "validation_accuracy", or, in '
            'Python, "validation_" followed by a name from `metrics`.'
        ),
    ] = "validation_loss"
    tuning_goal: Annotated[
        Literal["min", "max"] | None,
        Help(
            'Whether tuning minimises ("min") or maximises ("max") that score. Only a metric of '
            "your own needs this."
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        measure = self.tuning_measure
        if not measure.startswith("validation_"):
            raise InputError(
                "tuning_measure must be such as validation_loss, or validation_f1 for a metric "
                f"called f1, not {measure!r}."
            )
        if self.tuning_goal is None and measure not in _GOALS:
            raise InputError(
                f'Should {measure} be low or high? Give tuning_goal="min" or "max", or else use '
                f"{' or '.join(_GOALS)}."
            )

    @property
    def goal(self) -> str:
        return self.tuning_goal or _GOALS[self.tuning_measure]


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings(Tuning):
    """The settings that a comparison has besides those of its runs."""

    seeds: Annotated[
        int | Sequence[int],
        Help(
            "The number of seeds, or a list of the seeds themselves. The limit is 1,000 seeds.",
            flag="N|A,B",
        ),
    ] = 3
    jobs: Annotated[
        Annotated[int, Range(1, 1024, "[]")] | None,
        Help(
            "The number of runs that train at once, each in its own process. The default is as "
            "many as the cores and memory allow, or one on a GPU.",
            flag="N",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Ranking(Settings):
    """The settings that say how a report ranks the methods. They do not affect any run."""

    rank_by: Annotated[
        str | None,
        Help(
            "The score that ranks the methods: a key of the history, such as test_loss, or the "
            "name of a metric of your own. The default is the accuracy, or else the loss.",
            flag="SCORE",
        ),
    ] = None
    rank_goal: Annotated[
        Literal["min", "max"] | None,
        Help(
            'Whether the lowest ("min") or the highest ("max") score is the best. You need this '
            "only if the score's name does not tell.",
            flag="GOAL",
        ),
    ] = None
    baseline: Annotated[
        str | None,
        Help(
            "The label of the method that the others are measured against. The default is FedAvg, "
            "or else the first method.",
            flag="LABEL",
        ),
    ] = None


def is_of_part(name: str) -> bool:
    """Returns whether `name` is the key of a field of one of the `PARTS`."""
    part, underscore, _ = name.partition("_")
    return bool(underscore) and part in PARTS


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns `values`, with each relative path among them joined to `folder`."""

    def placed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return anchored(value, folder)
        if isinstance(value, list):
            return [placed(key, each) for each in value]
        if not isinstance(value, str) or value.startswith("hf:"):
            return value
        is_code = key in (*NAMING_CODE, "algorithms") and ".py:" in value
        # Treat it as a path only if it holds weights, since an algorithm may also have a setting
        # called `start_from`.
        is_weights = key == "start_from" and _holds_weights(folder / Path(value).expanduser())
        is_path = is_code or is_weights or key in ("data", "schema", "out")
        return str(folder / Path(value).expanduser()) if is_path else value

    return {key: placed(key, value) for key, value in values.items()}


def _holds_weights(path: Path) -> bool:
    return path.suffix == ".safetensors" or (path / MODEL).is_file()
