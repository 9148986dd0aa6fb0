"""Builds a `Plan` for each combination of `vary` from the arguments of `fewsync.compare`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from fewsync.algorithms.interface import Algorithm
from fewsync.core.declarations import declarations
from fewsync.core.errors import InputError, unknown_name
from fewsync.experiments.comparison.plan import (
    Plan,
    PlannedMethod,
    plan_of,
    planned_method,
)
from fewsync.experiments.comparison.search import Point, samples
from fewsync.experiments.comparison.variation import crossed
from fewsync.experiments.config import names_in
from fewsync.experiments.parts import part_declarations
from fewsync.experiments.resolving import merged
from fewsync.experiments.user_code import find_algorithm
from fewsync.experiments.variants import with_settings
from fewsync.simulation.options import Arguments, Surroundings
from fewsync.simulation.training import LOCAL_WORK

OPTIONS = {name: each for name, each in declarations(Surroundings).items() if name != "seed"}
_PER_METHOD = {n for n, each in (OPTIONS | part_declarations()).items() if each.help.per_method}
_PER_METHOD.add("model")


def plans_of(
    methods: Any,
    options: Mapping[str, Any],
    asked: Mapping[str, Any],
    vary: Any,
    share_out: Callable[[Sequence[str], Collection[str]], list[str]],
) -> list[Plan]:
    """Returns the checked plans. `share_out` picks the keys of `vary` that are hyperparameters."""
    combinations, is_tuned = crossed({} if vary is None else vary), asked.get("trials") != 0
    varied = [key for key in combinations[0].values if key in declarations(Arguments)]
    for key in varied:
        if key not in OPTIONS or key == "rounds":
            raise InputError(f"{key} cannot be varied. Make a comparison for each of its values.")
    tables = _tables(methods)
    own = {field.name for table in tables.values() for field in fields(table["algorithm"])}
    others = [key for key in combinations[0].values if key not in varied]
    hyperparameters = share_out(others, own)
    plans = []
    for each in combinations:
        fixed = {key: each.values[key] for key in hyperparameters}
        planned = [
            _method(label, table, fixed, is_tuned, varied) for label, table in tables.items()
        ]
        shared = merged(options, {key: each.values[key] for key in varied})
        plans.append(replace(plan_of(shared, planned, asked), combination=each))
    return plans


def _tables(given: Any) -> dict[str, dict[str, Any]]:
    """Returns each method's settings by its label, with an object as its "algorithm"."""
    if isinstance(given, str | Algorithm):
        given = names_in(given) if isinstance(given, str) else [given]
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise InputError(f'methods must be such as ["fedavg", fewsync.FedAdamom()], not {given!r}.')
    tables: dict[str, dict[str, Any]] = {}
    for label, each in given.items() if isinstance(given, Mapping) else ((None, m) for m in given):
        table = dict(each) if isinstance(each, Mapping) else {"algorithm": each}
        found = table.pop("algorithm", label)
        if not isinstance(found, str | Algorithm):
            raise InputError(f'A method is such as "fedavg" or fewsync.FedAvg(), not {found!r}.')
        if label is None:
            label = found if isinstance(found, str) else type(found).__name__
        if str(label) in tables:
            raise InputError(f"Two methods are called {label}. Name them, in a dict.")
        base = find_algorithm(found, {}) if isinstance(found, str) else found
        tables[str(label)] = {"algorithm": base} | table
    return tables


def _method(
    label: str, table: dict[str, Any], fixed: dict[str, Any], is_tuned: bool, varied: Sequence[str]
) -> PlannedMethod:
    """Returns a method, with those of the `fixed` hyperparameters from `vary` that it has."""
    base = table["algorithm"]
    own = {field.name for field in fields(base)}
    for name in table.keys() - {"algorithm"} - (own - fixed.keys()):
        if name in (*varied, *fixed) or (name in LOCAL_WORK and LOCAL_WORK & set(varied)):
            raise InputError(f"vary decides {name}, so {label} cannot set it.")
        if name in declarations(Arguments).keys() - _PER_METHOD:
            raise InputError(f"{name} must be the same for all, so {label} cannot set it.")
        if name not in _PER_METHOD:
            raise unknown_name(f"setting of {label}:", name, own | _PER_METHOD)
    table = table | {name: value for name, value in fixed.items() if name in own}
    method = planned_method(label, table, base, own, is_tuned)
    for point in samples(method.space):  # Every value is checked before any training.
        at_point(method, point)
    return method


def at_point(method: PlannedMethod, point: Point) -> tuple[Algorithm, dict[str, Any]]:
    """Returns a method's algorithm and its options for `simulate`, at a point of its search."""
    settings = method.fixed | point
    base = settings.pop("algorithm")
    own = {f.name: settings.pop(f.name) for f in fields(base) if f.name in settings}
    # To a search, None stands for the default.
    options = {
        n: v for n, v in settings.items() if v is not None or not method.is_open or n not in point
    }
    return with_settings(base, own), options
