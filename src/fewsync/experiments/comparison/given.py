"""Builds a comparison's methods and options from the arguments of `fewsync.compare`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from fewsync.algorithms.catalogue import algorithm
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError, unknown_name
from fewsync.experiments.comparison.budget import default_space
from fewsync.experiments.comparison.plan import PlannedMethod
from fewsync.experiments.comparison.search import Point, dimension, samples
from fewsync.experiments.variants import with_settings
from fewsync.simulation.simulate import simulate

OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(simulate).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
_INSTEAD = {
    "seed": "Give seeds.",
    "checkpoint": "Give out.",
    "resume": "It carries on with whatever is in out.",
    "distributed": "It shares the cores by itself.",
    "progress": "It is the whole comparison's.",
    "rounds": "They are the same in every run.",
}
_OF_A_METHOD = {
    *("lr_decay", "lr_schedule", "compression", "local_epochs", "local_steps", "batch_size"),
    *("aggregator", "personal", "finetune_epochs", "finetune_lr"),
}
_LOCAL_WORK = {"local_epochs", "local_steps"}


def check_options(names: Sequence[str]) -> None:
    """Raises `InputError` for a name that a comparison cannot pass on to `simulate`."""
    for name in names:
        if name in _INSTEAD:
            raise InputError(f"A comparison's runs take no {name}. {_INSTEAD[name]}")
        if name not in OPTIONS:
            raise unknown_name("option", name, [*OPTIONS, "seeds", "trials", "vary", "jobs", "out"])


def overlaid(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `options` updated with `changes`.

    `local_steps` and `local_epochs` are alternatives, so a change to either one replaces both.
    """
    gone = _LOCAL_WORK if _LOCAL_WORK & changes.keys() else ()
    return {name: value for name, value in options.items() if name not in gone} | dict(changes)


def configured(method: PlannedMethod, point: Point) -> tuple[Algorithm, dict[str, Any]]:
    """Returns a method's algorithm and its options for `simulate`, at a point of its search."""
    settings = method.fixed | point
    base = settings.pop("algorithm")
    own = {f.name: settings.pop(f.name) for f in fields(base) if f.name in settings}
    # To a search, None stands for the default.
    options = {
        n: v for n, v in settings.items() if v is not None or not method.is_open or n not in point
    }
    return with_settings(base, own), options


def methods_from(given: Any, is_tuned: bool, varied: Sequence[str]) -> list[PlannedMethod]:
    """Converts the `methods` argument of `fewsync.compare` into checked, labelled methods."""
    if isinstance(given, str | Algorithm):
        given = [given]
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise InputError(f'methods must be such as ["fedavg", fewsync.FedAdamom()], not {given!r}.')
    named = given.items() if isinstance(given, Mapping) else [(None, each) for each in given]
    methods = [_method(label, each, is_tuned, varied) for label, each in named]
    labels = [method.label for method in methods]
    for label in labels:
        if labels.count(label) > 1:
            raise InputError(f"Two methods are called {label}. Name them, in a dict.")
    return methods


def _method(label: Any, given: Any, is_tuned: bool, varied: Sequence[str]) -> PlannedMethod:
    table = dict(given) if isinstance(given, Mapping) else {"algorithm": given}
    found = table.pop("algorithm", label)
    if not isinstance(found, str | Algorithm):
        raise InputError(f'A method is such as "fedavg" or fewsync.FedAvg(), not {found!r}.')
    if label is None:
        label = found if isinstance(found, str) else type(found).__name__
    base = algorithm(found) if isinstance(found, str) else found
    own = {field.name for field in fields(base)}
    for name in table.keys() - own:
        if name in varied or (name in _LOCAL_WORK and _LOCAL_WORK & set(varied)):
            raise InputError(f"vary decides {name}, so {label} cannot set it.")
        if name in OPTIONS.keys() - _OF_A_METHOD:
            raise InputError(f"{name} must be the same for all, so {label} cannot set it.")
        if name not in _OF_A_METHOD:
            raise unknown_name(f"setting of {label}:", name, own | _OF_A_METHOD)
    searched = {name for name, value in table.items() if isinstance(value, list | dict)}
    searched -= {"personal"} - own  # Its one value is a list.
    space = {name: dimension(name, value) for name, value in table.items() if name in searched}
    fixed = {"algorithm": base} | {n: value for n, value in table.items() if n not in searched}
    method = PlannedMethod(str(label), fixed, space)
    if is_tuned and not space:
        method = replace(method, space=default_space(configured(method, {})[0], fixed))
    for point in samples(method.space):  # Every value is checked before any training.
        configured(method, point)
    return method
