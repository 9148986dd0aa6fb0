"""The source of a comparison's runs when Python objects describe them, as in `fewsync.compare`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import chain
from typing import Any

import tomli_w
import torch
from torch import nn

from fewsync.adapters.batch import CPU
from fewsync.adapters.examples import Examples, Reader
from fewsync.algorithms.catalogue import algorithm
from fewsync.algorithms.interface import Algorithm
from fewsync.core.declarations import declarations
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.seeding import Purpose, derive, preserved_generators, seed_globals
from fewsync.core.storage import load_part
from fewsync.core.version import FORMAT
from fewsync.experiments.comparison.experiment import RunSpec, Source
from fewsync.experiments.comparison.held_out import hold_out, pooled
from fewsync.experiments.comparison.plan import (
    Plan,
    PlannedMethod,
    Terms,
    check_adds_to,
    plan_of,
    planned_method,
)
from fewsync.experiments.comparison.search import Point, samples
from fewsync.experiments.comparison.variation import Combination, crossed, shown
from fewsync.experiments.outcome import Roster
from fewsync.experiments.parts import assembled, part_declarations, privacy_of
from fewsync.experiments.prepared import LAZY_CLIENTS_SEEN, PreparedRun, opened
from fewsync.experiments.resolving import merged
from fewsync.experiments.variants import with_settings
from fewsync.migration import comparisons as format1
from fewsync.runs.comparison import FROM_PYTHON, ComparisonFolder
from fewsync.runs.files import blamed_on
from fewsync.runs.folder import checkpoint_of
from fewsync.simulation.fingerprint import (
    CALLBACKS,
    check_unchanged,
    code_that_changes,
    fingerprint,
    fingerprints,
)
from fewsync.simulation.loads import Role, check_loads, sampled_checksum, unpack_loads
from fewsync.simulation.options import Arguments, Surroundings, options_among
from fewsync.simulation.population import load_client
from fewsync.simulation.training import LOCAL_WORK

_OPTIONS = {name: each for name, each in declarations(Surroundings).items() if name != "seed"}
_PER_METHOD = {n for n, each in (_OPTIONS | part_declarations()).items() if each.help.per_method}
_DATA = ("test", "validation", "client_test")
_KEPT = {
    name: each.default
    for name, each in _OPTIONS.items()
    if name == "metrics" or not (each.help.free_on_resume or name in _DATA)
}
"""The defaults of the options that must stay the same when a comparison continues.

Unlike a single run, a comparison keeps its metrics, since its table shows them for every run.
"""
_EXAMPLES_SEEN = 64


def plans_of(
    methods: Any, options: Mapping[str, Any], asked: Mapping[str, Any], vary: Any
) -> list[Plan]:
    """Converts the arguments of `fewsync.compare` into a plan for each combination of `vary`."""
    combinations = crossed({} if vary is None else vary)
    varied = [key for key in combinations[0].values if key in declarations(Arguments)]
    for key in varied:
        if key not in _OPTIONS or key == "rounds":
            raise InputError(f"{key} cannot be varied. Make a comparison for each of its values.")
    plan = plan_of(dict(options), _methods(methods, asked.get("trials") != 0, varied), asked)
    return [
        replace(plan, shared=merged(options, {k: each.values[k] for k in varied}), combination=each)
        for each in combinations
    ]


def _methods(given: Any, is_tuned: bool, varied: Sequence[str]) -> list[PlannedMethod]:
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
        if name in varied or (name in LOCAL_WORK and LOCAL_WORK & set(varied)):
            raise InputError(f"vary decides {name}, so {label} cannot set it.")
        if name in declarations(Arguments).keys() - _PER_METHOD:
            raise InputError(f"{name} must be the same for all, so {label} cannot set it.")
        if name not in _PER_METHOD:
            raise unknown_name(f"setting of {label}:", name, own | _PER_METHOD)
    method = planned_method(str(label), {"algorithm": base} | table, base, own, is_tuned)
    for point in samples(method.space):  # Every value is checked before any training.
        _configured(method, point)
    return method


def _configured(method: PlannedMethod, point: Point) -> tuple[Algorithm, dict[str, Any]]:
    """Returns a method's algorithm and its options for `simulate`, at a point of its search."""
    settings = method.fixed | point
    base = settings.pop("algorithm")
    own = {f.name: settings.pop(f.name) for f in fields(base) if f.name in settings}
    # To a search, None stands for the default.
    options = {
        n: v for n, v in settings.items() if v is not None or not method.is_open or n not in point
    }
    return with_settings(base, own), options


def _arguments_for_clients(plan: Plan) -> dict[str, Any]:
    """Returns the values of `vary` that are not options of `simulate`."""
    return {key: value for key, value in plan.combination.values.items() if key not in _OPTIONS}


class ObjectSource(Source):
    """Builds each run from the user's model and clients, or from the functions that make them."""

    def __init__(self, model: Any, clients: Any, plan: Plan) -> None:
        self._given_model, self._given_clients = model, clients
        self._dtype = torch.get_default_dtype()
        self._callbacks_at_start = fingerprint(plan.shared.get("callbacks", ()))
        self._last: dict[tuple[str, int, bool], tuple[Sequence[Any], dict[str, Any]]] = {}
        self._is_made = callable(clients) and not hasattr(clients, "__getitem__")
        arguments = _arguments_for_clients(plan)
        if self._is_made:
            try:
                inspect.signature(clients).bind(seed=0, **arguments)
            except TypeError as error:
                names = ", ".join(["seed", *arguments])
                raise InputError(f"clients must be a function of {names}: {error}.") from error
        elif arguments:
            raise InputError(
                f"{min(arguments)} is no option of simulate, so to vary it, clients must be a "
                "function of seed and of it."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": {}}

    def prepare(self, plan: Plan, spec: RunSpec) -> PreparedRun:
        torch.set_default_dtype(self._dtype)  # Another process starts with float32.
        found, own = _configured(spec.method, spec.point)
        model = self._model(spec.seed)
        clients, held_out = self._data(plan, spec.seed, spec.trial is not None)
        options = merged(plan.shared, own, held_out, {"seed": spec.seed})
        if spec.trial is not None:
            options |= spec.trial | {"test": None, "callbacks": ()}
        roster = Roster.guessed(model, clients, options)
        return PreparedRun(model, clients, found, assembled(options), roster)

    def algorithm(self, plan: Plan, method: PlannedMethod) -> Algorithm:
        return _configured(method, {})[0]

    def _model(self, seed: int) -> nn.Module:
        model = self._given_model
        if callable(model) and not isinstance(model, nn.Module):
            with preserved_generators():
                seed_globals(derive(seed, Purpose.WEIGHTS), CPU)
                model = model()
        if not isinstance(model, nn.Module):
            raise InputError(
                "model must be a torch.nn.Module, or a function that returns one, not "
                f"{type(model).__name__}."
            )
        return model

    def _reader(self, plan: Plan) -> Reader:
        given = {
            n: v for n, v in plan.shared.items() if n in ("batch_size", "drop_last", "collate_fn")
        }
        return options_among(given).reader(self._model(plan.seeds[0]), CPU, given)

    def _data(self, plan: Plan, seed: int, is_trial: bool) -> tuple[Sequence[Any], dict[str, Any]]:
        """Returns the clients, and the options that hold a trial's held-out data.

        The last result is cached, since consecutive runs tend to share it.
        """
        if (key := (plan.combination.stored.folder, seed, is_trial)) in self._last:
            return self._last[key]
        clients, self._last = self._given_clients, {}
        scores_clients = plan.shared.get("client_test") is not None
        with preserved_generators():
            seed_globals(derive(seed, Purpose.LOADING), CPU)
            if self._is_made:
                clients = clients(seed=seed, **_arguments_for_clients(plan))
            if isinstance(clients, Mapping) or not hasattr(clients, "__getitem__"):
                raise InputError(f"clients must be a sequence, not {type(clients).__name__}.")
            held: dict[str, Any] = {}
            if is_trial and (scores_clients or plan.shared.get("validation") is None):
                share = plan.tuning.tuning_share
                clients, parts = hold_out(clients, self._reader(plan), share, seed)
                held = {"client_test": parts} if scores_clients else {"validation": pooled(parts)}
        self._last[key] = clients, held
        return clients, held

    def _sets(self, plan: Plan) -> Iterator[tuple[str, list[Examples]]]:
        """Yields each part of the data with its name in messages.

        Only a few lazy clients are read.
        """
        read = self._reader(plan)
        for seed in plan.seeds if self._is_made else plan.seeds[:1]:
            clients = opened(self._data(plan, seed, False)[0], read, seed, LAZY_CLIENTS_SEEN)
            yield f"the data of seed {seed}", list(clients.values())
        for name in _DATA:
            given = plan.shared.get(name)
            sets = given if name == "client_test" and given is not None else [given]
            scored = partial(read, name=f"the {name} set", is_scored=True)
            yield f"the {name} data", [scored(each) for each in sets if each is not None]

    def code_fingerprints(self, plan: Plan) -> dict[str, int]:
        options = {f"the {name} option": value for name, value in _kept(plan).items()}
        found = {CALLBACKS: fingerprint(plan.shared.get("callbacks", ()))}
        for seed in plan.seeds:
            model = {f"the model of seed {seed}, or its weights,": self._model(seed)}
            found |= fingerprints(model | (options if seed == plan.seeds[0] else {}))
        return found | {f"the method {m.label}": fingerprint(m.as_written()) for m in plan.methods}

    def data_fingerprints(self, plan: Plan) -> dict[str, int]:
        with preserved_generators():
            found = {"the number of clients": len(self._data(plan, plan.seeds[0], False)[0])}
            for name, sets in self._sets(plan):
                batchings = [each.batching for each in sets]
                found[name] = fingerprint([sampled_checksum(sets, _EXAMPLES_SEEN), batchings])
        return found

    def format_1_fingerprints(self, plan: Plan) -> dict[str, int]:
        things = [(f"the {name} option", value) for name, value in _kept(plan).items()]
        things += [(f"the method {method.label}", method.as_written()) for method in plan.methods]
        models = ((f"the model of seed {s}, or its weights,", self._model(s)) for s in plan.seeds)
        with preserved_generators():
            return format1.of_objects(chain(things, models), self._sets(plan))

    def to_toml(self, plan: Plan, varied: Sequence[Combination] = ()) -> str:
        header = "# Written by fewsync.compare. Call it again with the same out to carry on.\n"
        values = {"format_version": FORMAT, FROM_PYTHON: True} | _terms(plan)._asdict()
        return header + tomli_w.dumps(values)

    def check_adds_to_stored(self, plan: Plan, folder: ComparisonFolder) -> None:
        stored = folder.read_plan()
        if not stored.get(FROM_PYTHON):
            raise InputError(f"The command made {folder.path}. Use another folder.")
        with blamed_on(folder.plan_path):
            check_adds_to(Terms(*(stored[name] for name in Terms._fields)), _terms(plan), folder)

    def check_stored_runs(self, plan: Plan, folder: ComparisonFolder) -> None:
        slugs, trials = [method.slug for method in plan.methods], range(plan.tuning.trials)
        stages = {(s, False): [folder.final(slug, s) for slug in slugs] for s in plan.seeds}
        stages[plan.seeds[0], True] = [folder.trial(m, n + 1) for m in slugs for n in trials]
        for (seed, is_trial), runs in stages.items():
            parts = [
                load_part(path, "loads/") for path in map(checkpoint_of, runs) if path.exists()
            ]
            # A run notes its callbacks if they have changed its model.
            names = (name for _, fields in parts for name in fields.get("fingerprints", ()))
            would_change = parts and code_that_changes(plan.shared.get("callbacks", ()))
            if would_change or any(name.startswith(CALLBACKS) for name in names):
                now = {CALLBACKS: self._callbacks_at_start}
                check_unchanged(folder.read_fingerprints(), now, folder.path)
            if loads := {load for tensors, _ in parts for load in unpack_loads(tensors)}:
                with preserved_generators():
                    open_set = partial(self._open_set, plan, self._reader(plan), seed, is_trial)
                    check_loads(loads, open_set, folder.path)

    def _open_set(
        self, plan: Plan, read: Reader, seed: int, is_trial: bool, role: Role, number: int
    ) -> Examples:
        clients, held_out = self._data(plan, seed, is_trial)
        if role is Role.CLIENT:
            return load_client(clients, number, read, seed)
        given = (plan.shared | held_out)[name := role.name.lower()]
        return read(given[number] if role is Role.CLIENT_TEST else given, name, True)


def _kept(plan: Plan) -> dict[str, Any]:
    return {name: plan.shared.get(name, default) for name, default in _KEPT.items()}


def _terms(plan: Plan) -> Terms:
    settings = {name: repr(shown(value)) for name, value in _kept(plan).items()}
    settings |= asdict(plan.tuning) | {"tuning_goal": plan.tuning.goal}
    methods = {
        m.label: {n: repr(shown(v)) for n, v in m.as_written().items()} for m in plan.methods
    }
    has_budget = getattr(privacy_of(plan.shared), "epsilon", None) is not None
    return Terms(settings, methods, plan.seeds, plan.rounds, has_budget)
