"""Recipes for the experiments of Hou et al. (CVPR 2026), and the results that they published.

A recipe is the settings that a comparison's TOML file would hold. Reports quote the results.
"""

import csv
from collections.abc import Mapping
from importlib.resources import files
from itertools import product
from typing import Any, Literal, NamedTuple, cast


class Recipe(NamedTuple):
    """A named comparison, with the description that `fewsync list` prints."""

    description: str
    settings: Mapping[str, Any]
    assumed: tuple[str, ...] = ()
    """One sentence for each choice that the paper leaves open, and that the recipe has to make."""


_METHODS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("fedavg", "fedavgm", "fedadam", "fedadagrad", "fedyogi")},
    "fafed": {},
    "fedcada": {},
    "fadas": {"server_lr": 0.01},
    "fedadamom": {},
}
_PROTOCOL = {
    "rounds": 1000,
    "local_epochs": 5,
    "weighting": "uniform",
    "lr_decay": 0.998,
    "weight_decay": 1e-3,
    "clip_norm": 10,
    "seeds": 4,
    "trials": 0,
    "methods": _METHODS,
}
_SCALES = {
    "moderate": {"clients": 100, "clients_per_round": 5, "batch_size": 50},
    "large": {"clients": 500, "clients_per_round": 10, "batch_size": 20},
}
_PARTITIONS: dict[str, dict[str, Any]] = {
    "0.3": {"partition": "dirichlet", "dirichlet_alpha": 0.3},
    "0.6": {"partition": "dirichlet", "dirichlet_alpha": 0.6},
    "iid": {"partition": "iid"},
}
_PADDING = {"cifar-10": 4, "cifar-100": 4, "tiny-imagenet": 8}
_SWEEPS = {
    "server_lr": (3, 2, 1, 0.9, 0.7, 0.5, 0.1),
    "eps": (0.5, 0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-8),
    "beta2": (0.01, 0.05, 0.1, 0.2, 0.3),
}

_UNTUNED = (
    "The paper does not print its tuned settings, so the recipe takes its server rates and "
    "fewsync's other defaults."
)
_ALPHA = "The paper gives no Dirichlet α for this table, and the recipe takes 0.3."
_CNN = "The paper's CNN was not released, so its layers are inferred."


def _images(dataset: str, scale: str, partition: str) -> dict[str, Any]:
    inputs = {"dataset": dataset, "augment": True, "crop_padding": _PADDING[dataset]}
    return _PROTOCOL | _SCALES[scale] | _PARTITIONS[partition] | inputs | {"model": "resnet18"}


def _recipes() -> dict[str, Recipe]:
    demo = {"dataset": "digits", "clients": 20, "clients_per_round": 5, "batch_size": 16}
    demo |= {"rounds": 40, "eval_every": 2, "seeds": 3, "trials": 9, "tuning_rounds": 15}
    demo |= {"algorithms": ["fedavg", "fedadamom", "local-adam"]}
    recipes = {"demo": Recipe("Three optimizers on the built-in digits, tuned alike.", demo)}

    for dataset, scale, partition in product(_PADDING, _SCALES, _PARTITIONS):
        spread = "IID" if partition == "iid" else f"α {partition}"
        recipes[f"{dataset}-{scale}-{partition}"] = Recipe(
            f"ResNet-18, {_SCALES[scale]['clients']} clients, {spread}.",
            _images(dataset, scale, partition),
            (_UNTUNED, _ALPHA) if (scale, partition) == ("large", "0.3") else (_UNTUNED,),
        )
    for dataset in ("cifar-10", "cifar-100"):
        settings = _images(dataset, "moderate", "0.3") | {"model": "cnn"}
        recipes[f"{dataset}-cnn"] = Recipe(
            "The CNN, 100 clients, α 0.3.", settings, (_UNTUNED, _ALPHA, _CNN)
        )
    for dataset, batch_size in {"femnist": 50, "celeba": 50, "shakespeare": 100}.items():
        leaf = {"max_clients": 2000, "clients_per_round": 5, "batch_size": batch_size}
        recipes[dataset] = Recipe(
            "LEAF's natural clients, up to 2,000.",
            _PROTOCOL | leaf | {"dataset": dataset},
            (_UNTUNED,),
        )
    for name, values in _SWEEPS.items():
        methods = {f"{name}={x:g}": {"algorithm": "fedadamom", name: x} for x in values}
        recipes[f"sweep-{name.replace('_', '-')}"] = Recipe(
            f"FedAdamom's {name}, on cifar-10-moderate-0.3.",
            _images("cifar-10", "moderate", "0.3") | {"methods": methods},
        )
    return {
        name: recipe._replace(settings={**recipe.settings, "recipe": name})
        for name, recipe in recipes.items()
    }


RECIPES = _recipes()

_OF_COMPARISONS = ("algorithms", "methods", "seeds", "trials", "tuning_rounds")
_OF_THE_PROTOCOL = (
    *("dataset", "max_clients", "clients", "partition", "dirichlet_alpha", "augment"),
    *("crop_padding", "model", "rounds", "clients_per_round", "local_epochs", "batch_size"),
    *("weighting", "lr_decay", "weight_decay", "clip_norm"),
)
_OFF_IN_THE_PAPER = ("validation_share", "drop_rate", "compression", "autocast", "clip_value")


def for_one_run(name: str, algorithm: str) -> dict[str, Any]:
    """Returns a recipe's settings for a single run of one of its methods, or of any algorithm."""
    settings = RECIPES[name].settings
    shared = {key: value for key, value in settings.items() if key not in _OF_COMPARISONS}
    return {**shared, "algorithm": algorithm, **settings.get("methods", {}).get(algorithm, {})}


def departures(recipe: str, config: Mapping[str, Any]) -> list[str]:
    """Returns one sentence for each way in which a run's `config` differs from the paper."""
    if recipe not in RECIPES:
        return []
    paper = RECIPES[recipe].settings
    run = {**config, **config.get("hyperparameters", {})}
    return [
        *(
            f"{key} is {run.get(key, 'unset')}, and {paper[key]} in the paper."
            for key in _OF_THE_PROTOCOL
            if key in paper and run.get(key) != paper[key]
        ),
        *(
            f"{key} is {run[key]}, and off in the paper."
            for key in _OFF_IN_THE_PAPER
            if run.get(key)
        ),
        *RECIPES[recipe].assumed,
    ]


Measure = Literal["accuracy_at", "rounds_to", "top_accuracy"]

# In the order of each recipe's methods.
_SWEEP_ACCURACIES = {
    "sweep-server-lr": ("45.9", "88.73", "88.93", "87.94", "87.33", "84.89", "69.55"),
    "sweep-eps": ("88.28", "88.33", "88.80", "88.93", "88.91", "88.64", "88.58"),
}


class PublishedFigure(NamedTuple):
    """One number from the paper, for the method called `label`."""

    table: int | None
    """The number of the paper's table, or None for the sensitivity sweeps."""
    label: str
    measure: Measure
    at: float | None
    """The round, or the target accuracy from 0 to 1."""
    value: str
    """The number exactly as the paper prints it."""


def published(recipe: str) -> list[PublishedFigure]:
    """Returns the paper's results for a recipe, or an empty list if it has none."""
    if recipe in _SWEEP_ACCURACIES:
        pairs = zip(RECIPES[recipe].settings["methods"], _SWEEP_ACCURACIES[recipe], strict=True)
        return [PublishedFigure(None, label, "top_accuracy", None, value) for label, value in pairs]
    text = files(__package__).joinpath("published_results.csv").read_text(encoding="utf-8")
    header, *rows = csv.reader(text.splitlines())
    return [
        PublishedFigure(int(table), label, cast(Measure, measure), float(at) if at else None, value)
        for name, table, measure, at, *values in rows
        if name == recipe
        for label, value in zip(header[4:], values, strict=True)
    ]
