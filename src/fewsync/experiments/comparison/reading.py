"""Builds a `Plan` from layers of settings: a recipe or a file, and then the flags."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fewsync.core.declarations import declarations
from fewsync.core.errors import InputError, unknown_name
from fewsync.experiments.comparison.plan import Plan, PlannedMethod, plan_of, planned_method
from fewsync.experiments.comparison.search import Point, samples
from fewsync.experiments.comparison.variation import crossed
from fewsync.experiments.config import RunConfig, Tuning, anchored, names_in
from fewsync.experiments.problem import OF_OWN_DATA
from fewsync.experiments.resolving import DECLARED, KEYS, RESERVED, claimed_by, merged, resolve
from fewsync.experiments.user_code import check_name_clashes, find_algorithm, short_names
from fewsync.rounds.privacy import Privacy
from fewsync.simulation.training import LOCAL_WORK

_DEFAULT_ALGORITHMS = ("fedavg", "fedadam", "fedadamom")
_MAX_METHODS = 100
_PER_METHOD = {key for key, setting in DECLARED.items() if setting.help.per_method}
_SHARED = KEYS - _PER_METHOD - {"label", "seed"}
_OWN = {"algorithms", "seeds", *declarations(Tuning)}
_RESERVED = RESERVED | _OWN | {"methods"}
# Every combination of `vary` has the same data, methods and budget.
_NEVER_VARIED = {
    *(*_OWN, *OF_OWN_DATA, "dataset", "data", "max_clients", "device", "rounds"),
    *("algorithm", "methods", "hyperparameters", "label", "seed", "out"),
}


class _Layer:
    """The settings from one source, grouped by whether they are for one method, all or the plan."""

    def __init__(self, written: Mapping[str, Any], claimed: Set[str] = frozenset()) -> None:
        self.written = written
        tables = written.get("methods", {})
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise InputError("methods holds a table for each method, such as [methods.fedavg].")
        self.methods = {label: dict(table) for label, table in tables.items()}
        for key, value in written.items():
            if "." in key:  # such as --set fedadam.server_lr=0.03
                label, _, name = key.rpartition(".")
                self.methods.setdefault(label, {})[name] = value
        self.declared = list(tables)

        values = merged({k: v for k, v in written.items() if k != "methods" and "." not in k})
        values.pop("label", None)
        # A file for one run is a comparison too, of one algorithm on one seed.
        for one, many in (("algorithm", "algorithms"), ("seed", "seeds")):
            if one in values:
                values.setdefault(many, [values.pop(one)])
        self.own = {key: values.pop(key) for key in _OWN & values.keys()}
        self.shared = {key: values.pop(key) for key in _SHARED & values.keys() - claimed}
        self.for_every_method = values

    def table_for(self, name: str, label: str) -> dict[str, Any]:
        """Returns this layer's settings for one method.

        A method from a file may be named by its full path, by its label, or by any suffix of the
        path that is at least as long as the label.
        """
        parts = Path(name).parts
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        keys = [name, *(ending for ending in endings if len(ending) >= len(label))]
        return next((self.methods[key] for key in keys if self.methods.get(key)), {})


def read_plans(*written: Mapping[str, Any]) -> list[Plan]:
    """Returns the plan for each combination of the values of `vary`."""
    vary: dict[str, Any] = {}
    layers = []
    for layer in written:
        if not isinstance(table := layer.get("vary", {}), dict):
            raise InputError(f"vary is a table, such as vary.local_steps = [1, 8], not {table!r}.")
        dotted = {key[5:]: value for key, value in layer.items() if key.startswith("vary.")}
        vary |= {key.replace("-", "_"): values for key, values in (table | dotted).items()}
        layers.append({k: v for k, v in layer.items() if k.partition(".")[0] != "vary"})
    for key, values in vary.items():
        if key in _NEVER_VARIED or "." in key:
            raise InputError(f"{key} cannot be varied. Make a comparison for each of its values.")
        if not isinstance(values, list) or any(isinstance(v, list | dict) for v in values):
            raise InputError(f"To vary {key}, give values such as [1, 8], not {values!r}.")
        vary[key] = [None if value == "none" else value for value in values]
        same = LOCAL_WORK if key in LOCAL_WORK else {key}
        for label, table in (item for layer in layers for item in _Layer(layer).methods.items()):
            if same & merged(table).keys():
                raise InputError(f"vary decides {key}, so {label} cannot set it.")
    return [
        replace(read_plan(*layers, _with_privacy_off(each.values, vary)), combination=each)
        for each in crossed(vary)
    ]


def _with_privacy_off(values: Mapping[str, Any], vary: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Returns a combination's `values`, and unsets the rest of privacy if they leave it out."""
    keys = ("privacy_epsilon", "privacy_noise_multiplier")
    varied = [key for key in keys if any(value is not None for value in vary.get(key, ()))]
    if varied and all(values[key] is None for key in varied):
        return dict(values) | {f"privacy_{field.name}": None for field in fields(Privacy)}
    return dict(values)


def read_plan(*written: Mapping[str, Any]) -> Plan:
    """Returns the checked plan that the layers describe. A later layer overrides an earlier one."""
    layers = [_Layer(layer) for layer in written]
    own = merged(*(layer.own for layer in layers))
    labels = _labels(own.pop("algorithms", None), layers)
    short = short_names(name for name in labels if ".py:" in name)
    algorithms = {name: _algorithm(name, short.get(name, name), layers) for name in labels}
    # A claimed name applies only to the algorithms that have a setting of that name.
    claimed = frozenset().union(*map(claimed_by, algorithms.values()))
    layers = [_Layer(layer, claimed) for layer in written]
    is_tuned = own.get("trials") != 0
    methods = [_method(name, short.get(name, name), layers, claimed, is_tuned) for name in labels]
    config = resolve(*(layer.shared for layer in layers)).located().as_written()
    _check_all_used(layers, labels, methods)

    shared = {key: value for key, value in config.items() if key in _SHARED - {"hyperparameters"}}
    common = merged(*(layer.for_every_method for layer in layers))
    plan = plan_of(shared, methods, own)
    plan = replace(plan, common={key: value for key, value in common.items() if value is not None})
    # Every value is checked before any training.
    configs = [config_of(plan, m, point, 0) for m in methods for point in samples(m.space)]
    # If one method has a model for each client, all are scored by client.
    return plan.sharing(client_test=True) if any(each.client_test for each in configs) else plan


def config_of(plan: Plan, method: PlannedMethod, point: Point, seed: int) -> RunConfig:
    """Returns the configuration of a method's final run on `seed`, with the values of `point`."""
    return resolve(plan.shared, method.fixed, point, {"label": method.label, "seed": seed})


def _labels(asked: Any, layers: Sequence[_Layer]) -> list[str]:
    declared = [label for layer in layers for label in layer.declared]
    labels = names_in(asked) if isinstance(asked, str) else asked
    if labels is None:
        labels = declared or list(_DEFAULT_ALGORITHMS)
    if not (isinstance(labels, list) and labels and all(isinstance(x, str) for x in labels)):
        raise InputError(f'algorithms must be names, such as ["fedavg", "fedadam"], not {asked!r}.')
    if len(labels) > _MAX_METHODS:
        raise InputError(f"A comparison may have {_MAX_METHODS} methods, not {len(labels)}.")
    return list(dict.fromkeys(labels))


def _takes(algorithm: str) -> set[str]:
    return _PER_METHOD | {field.name for field in fields(find_algorithm(algorithm, {}))}


def _algorithm(name: str, label: str, layers: Sequence[_Layer]) -> str:
    tables = (layer.table_for(name, label) for layer in layers)
    algorithm = merged({"algorithm": name}, *tables)["algorithm"]
    if not isinstance(algorithm, str):
        raise InputError(f"{label}'s algorithm must be one name, not {algorithm!r}.")
    return algorithm


def _method(
    name: str, label: str, layers: Sequence[_Layer], claimed: Set[str], is_tuned: bool
) -> PlannedMethod:
    tables = [layer.table_for(name, label) for layer in layers]
    algorithm = _algorithm(name, label, layers)
    check_name_clashes(algorithm, _RESERVED, [*(layer.written for layer in layers), *tables])
    its_own = claimed_by(algorithm)
    takes = _takes(algorithm) - claimed | its_own
    settings = {"algorithm": algorithm}
    for layer, table in zip(layers, tables, strict=True):
        if unfair := merged(table).keys() & (
            _SHARED - its_own - {"model"} | _OWN | {"label", "seed"}
        ):
            raise InputError(f"{min(unfair)} must be the same for all, so {label} cannot set it.")
        common = {key: value for key, value in layer.for_every_method.items() if key in takes}
        settings = merged(settings, common, table)
    settings = anchored({k: v for k, v in settings.items() if v is not None}, Path.cwd())
    # The order decides which trial is which, and a stored plan has its ranges after its lists.
    settings = dict(sorted(settings.items(), key=lambda item: isinstance(item[1], dict)))
    found = find_algorithm(algorithm, {})
    names = {field.name for field in fields(found)}
    method = planned_method(label, settings, found, names - _RESERVED, is_tuned)
    if clashes := (method.space.keys() - settings.keys()) & names & _RESERVED:
        raise InputError(
            f"{label} cannot tune its {min(clashes)}, since the command has a setting of that "
            "name. Rename the algorithm's."
        )
    return method


def _check_all_used(
    layers: Sequence[_Layer], names: list[str], methods: list[PlannedMethod]
) -> None:
    labels = {*names, *(method.label for method in methods)}
    taken = set().union(*(_takes(method.fixed["algorithm"]) for method in methods))
    for layer in layers:
        for label in layer.methods.keys() - labels - set(layer.declared):
            raise unknown_name("method", label, labels)
        for key, value in layer.for_every_method.items():
            if isinstance(value, dict) and key.replace("_", "-") in labels:
                raise InputError(f"A method's table is headed [methods.{key.replace('_', '-')}].")
            if key == "alpha" and key not in taken:
                raise InputError("No method has an alpha. Did you mean 'dirichlet_alpha'?")
            if key not in taken:
                raise unknown_name("setting", key, taken | _SHARED | _OWN)
