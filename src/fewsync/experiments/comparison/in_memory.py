"""The source of a comparison's runs when Python objects describe them, as in `fewsync.compare`."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import tomli_w
import torch
from torch import nn

from fewsync.adapters.batch import CPU
from fewsync.adapters.examples import Examples, Reader
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, preserved_generators, seed_globals
from fewsync.core.storage import load_part
from fewsync.core.version import FORMAT
from fewsync.experiments.comparison.arguments import OPTIONS, at_point
from fewsync.experiments.comparison.experiment import RunSpec, Source
from fewsync.experiments.comparison.held_out import hold_out, pooled
from fewsync.experiments.comparison.plan import (
    Plan,
    PlannedMethod,
    Terms,
)
from fewsync.experiments.comparison.variation import Combination, shown
from fewsync.experiments.outcome import Roster
from fewsync.experiments.parts import assembled, privacy_of
from fewsync.experiments.prepared import LAZY_CLIENTS_SEEN, PreparedRun, opened
from fewsync.experiments.resolving import merged
from fewsync.migration import comparisons as format1
from fewsync.runs.comparison import FROM_PYTHON, ComparisonFolder
from fewsync.runs.files import blamed_on
from fewsync.runs.folder import Record, checkpoint_of
from fewsync.simulation.fingerprint import (
    CALLBACKS,
    check_unchanged,
    code_that_changes,
    fingerprint,
    fingerprints,
)
from fewsync.simulation.loads import Role, check_loads, sampled_checksum, unpack_loads
from fewsync.simulation.options import options_among
from fewsync.simulation.population import load_client
from fewsync.simulation.tensorboard import TensorBoard

_DATA = ("test", "validation", "client_test")
_KEPT = {
    name: each.default
    for name, each in OPTIONS.items()
    if name == "metrics" or not (each.help.free_on_resume or name in _DATA)
}
"""The defaults of the options that must stay the same when a comparison continues.

Unlike a single run, a comparison keeps its metrics, since its table shows them for every run.
"""
_EXAMPLES_SEEN = 64


def _is_factory(given: Any) -> bool:
    return (
        callable(given) and not isinstance(given, nn.Module) and not hasattr(given, "__getitem__")
    )


def _parameters(given: Any) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of `given` if it is a factory, and otherwise none."""
    return inspect.signature(given).parameters if _is_factory(given) else {}


def _name_run(name: str, record: Record, _: nn.Module) -> None:
    record["run"] = name


class ObjectSource(Source):
    """Builds each run from the user's model and data, or from the functions that make them."""

    def __init__(self, model: Any, clients: Any, options: Mapping[str, Any]) -> None:
        self._given_model = model
        self._given_data = {"clients": clients} | {name: options.get(name) for name in _DATA}
        self._dtype = torch.get_default_dtype()
        self._callbacks_at_start = fingerprint(_callbacks(options))
        self._for_data: list[str] = []
        """The keys of `vary` that the functions which make the data receive."""
        self._last: dict[tuple[str, int, int | None], dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": {}}

    def share_out(self, keys: Sequence[str], hyperparameters: Collection[str]) -> list[str]:
        """Decides who receives each of these `keys` of `vary`, and returns the algorithms' keys.

        A function that names a key among its parameters receives that key, and then no algorithm
        does. A `clients` function with ``**kwargs`` receives every key that nobody else takes.
        """
        named = {name for given in self._given_data.values() for name in _parameters(given)}
        rest = [key for key in keys if key not in {*named, *_parameters(self._given_model)}]
        clients = _parameters(self._given_data["clients"]).values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in clients)
        for key in rest:
            if takes_any and key in hyperparameters:
                raise InputError(
                    f"{key} could be meant for clients or for an algorithm. To vary the data, name "
                    f"{key} among the parameters of clients. Otherwise, remove its **kwargs."
                )
            if not takes_any and key not in hyperparameters:
                raise InputError(
                    f"{key} is no option of simulate and no setting of an algorithm. To vary it, "
                    f"the model or the clients must be a function with a parameter called {key}."
                )
        self._for_data = [key for key in keys if key in named or (takes_any and key in rest)]
        return [] if takes_any else rest

    def prepare(self, plan: Plan, spec: RunSpec) -> PreparedRun:
        torch.set_default_dtype(self._dtype)  # Another process starts with float32.
        found, own = at_point(spec.method, spec.point)
        model = self.model(plan, spec.seed, own.pop("model", None))
        # The user's functions see only the seeds that were asked for, so trials take the first.
        is_trial = spec.trial is not None
        data = (
            self._data(plan, plan.seeds[0], spec.seed) if is_trial else self._data(plan, spec.seed)
        )
        options = merged(plan.shared, own, data, {"seed": spec.seed})
        clients, boards = options.pop("clients"), []
        if spec.trial is not None:
            options |= spec.trial | {"callbacks": ()}
        elif given := options.get("callbacks"):
            name = Path(plan.combination.stored.folder, spec.method.slug, f"seed-{spec.seed}")
            boards = [each.folder / name for each in given if isinstance(each, TensorBoard)]
            options["callbacks"] = [partial(_name_run, name.as_posix()), *_callbacks(options)]
        roster = Roster.guessed(model, clients, options)
        return PreparedRun(model, clients, found, assembled(options), roster, boards=boards)

    def algorithm(self, plan: Plan, method: PlannedMethod) -> Algorithm:
        return at_point(method, {})[0]

    def model(self, plan: Plan, seed: int, own: Any = None) -> nn.Module:
        """Returns the model that runs on `seed` start from. `own` is a method's own model."""
        model = self._given_model if own is None else own
        if _is_factory(model):
            # An optional parameter may have the name of a key for the data only by chance.
            values = {
                name: plan.combination.values[name]
                for name, each in _parameters(model).items()
                if name in plan.combination.values
                and (each.default is each.empty or name not in (*self._for_data, *OPTIONS))
            }
            model = _called("model", model, derive(seed, Purpose.WEIGHTS), values)
        if not isinstance(model, nn.Module):
            raise InputError(
                "model must be a torch.nn.Module, or a function that returns one, not "
                f"{type(model).__name__}."
            )
        return model

    def _reader(self, plan: Plan) -> Reader:
        names = ("batch_size", "drop_last", "collate_fn")
        given = {name: plan.shared[name] for name in names if name in plan.shared}
        return options_among(given).reader(self.model(plan, plan.seeds[0]), CPU, given)

    def _data(self, plan: Plan, seed: int, held_out_by: int | None = None) -> dict[str, Any]:
        """Returns the clients and the other sets, by the names of `simulate`'s arguments.

        For a trial, `held_out_by` is the seed that chooses the examples to score it on. The last
        result is cached, since consecutive runs tend to share it.
        """
        if (key := (plan.combination.stored.folder, seed, held_out_by)) in self._last:
            return self._last[key]
        self._last = {}
        data: dict[str, Any] = {name: plan.shared.get(name) for name in _DATA}
        data["clients"] = self._given_data["clients"]
        scores_clients = data["client_test"] is not None
        if held_out_by is not None:
            data |= {"test": None, "client_test": None}
        for name, given in data.items():
            if _is_factory(given):
                named = _parameters(given)
                takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
                keys = [key for key in self._for_data if takes_any or key in named]
                values = {"seed": seed} | {key: plan.combination.values[key] for key in keys}
                data[name] = _called(name, given, derive(seed, Purpose.LOADING), values)
        if isinstance(clients := data["clients"], Mapping) or not hasattr(clients, "__getitem__"):
            raise InputError(f"clients must be a sequence, not {type(clients).__name__}.")
        if held_out_by is not None and (scores_clients or data["validation"] is None):
            with preserved_generators():
                seed_globals(derive(held_out_by, Purpose.LOADING), CPU)
                held = hold_out(clients, self._reader(plan), plan.tuning.tuning_share, held_out_by)
            data["clients"] = held.clients
            data |= (
                {"client_test": held.parts}
                if scores_clients
                else {"validation": pooled(held.parts)}
            )
        self._last[key] = data
        return data

    def _sets(self, plan: Plan) -> Iterator[tuple[str, list[Examples]]]:
        """Yields each part of the data with its name in messages.

        Only a few lazy clients are read.
        """
        read = self._reader(plan)
        for seed in plan.seeds:
            for name, given in self._given_data.items():
                is_made = _is_factory(plan.shared.get(name, given))
                if not (is_made or seed == plan.seeds[0]):
                    continue
                data = self._data(plan, seed)[name]
                if name == "clients":
                    clients = opened(data, read, seed, LAZY_CLIENTS_SEEN)
                    yield f"the data of seed {seed}", list(clients.values())
                    continue
                sets = data if name == "client_test" and data is not None else [data]
                scored = partial(read, name=f"the {name} set", is_scored=True)
                title = f"the {name} data" + f" of seed {seed}" * is_made
                yield title, [scored(each) for each in sets if each is not None]

    def shared_fingerprints(self, plan: Plan) -> dict[str, int]:
        options = {f"the {name} option": value for name, value in _kept(plan).items()}
        found = {CALLBACKS: fingerprint(_callbacks(plan.shared))}
        for seed in plan.seeds:
            model = {f"the model of seed {seed}, or its weights,": self.model(plan, seed)}
            found |= fingerprints(model | (options if seed == plan.seeds[0] else {}))
        return found

    def method_fingerprint(self, plan: Plan, method: PlannedMethod) -> int:
        own = at_point(method, {})[1].get("model")
        built = None if own is None else self.model(plan, plan.seeds[0], own)
        return fingerprint([sorted(method.as_written().items()), built])

    def data_fingerprints(self, plan: Plan) -> dict[str, int]:
        with preserved_generators():
            found = {"the number of clients": len(self._data(plan, plan.seeds[0])["clients"])}
            for name, sets in self._sets(plan):
                batchings = [each.batching for each in sets]
                found[name] = fingerprint([sampled_checksum(sets, _EXAMPLES_SEEN), batchings])
        return found

    def format_1_fingerprints(self, plan: Plan) -> dict[str, int]:
        things = [(f"the {name} option", value) for name, value in _kept(plan).items()]
        things += [(f"the method {method.label}", method.as_written()) for method in plan.methods]
        models = (
            (f"the model of seed {s}, or its weights,", self.model(plan, s)) for s in plan.seeds
        )
        with preserved_generators():
            return format1.of_objects(chain(things, models), self._sets(plan))

    def to_toml(self, plan: Plan, varied: Sequence[Combination] = ()) -> str:
        header = "# Written by fewsync.compare. Call it again with the same out to carry on.\n"
        values = {"format_version": FORMAT, FROM_PYTHON: True} | self.terms(plan)._asdict()
        return header + tomli_w.dumps(values)

    def terms(self, plan: Plan) -> Terms:
        settings = {name: repr(shown(value)) for name, value in _kept(plan).items()}
        settings |= asdict(plan.tuning) | {"tuning_goal": plan.tuning.goal}
        methods = {
            m.label: {n: repr(shown(v)) for n, v in m.as_written().items()} for m in plan.methods
        }
        has_budget = getattr(privacy_of(plan.shared), "epsilon", None) is not None
        return Terms(settings, methods, plan.seeds, plan.rounds, has_budget)

    def stored_terms(self, folder: ComparisonFolder) -> Terms:
        stored = folder.read_plan()
        if not stored.get(FROM_PYTHON):
            raise InputError(f"The command made {folder.path}. Use another folder.")
        with blamed_on(folder.plan_path):
            settings, methods, seeds, rounds, has_budget = (stored[n] for n in Terms._fields)
            # A plan that was stored before an option existed had that option's default.
            defaults = {name: repr(shown(default)) for name, default in _KEPT.items()}
            settings = defaults | settings | {"trials": int(settings["trials"])}
            return Terms(settings, dict(methods), list(seeds), int(rounds), has_budget)

    def check_stored_runs(self, plan: Plan, folder: ComparisonFolder) -> None:
        # A pooled run numbers its examples otherwise, and the other methods have read the same.
        slugs = [m.slug for m in plan.methods if m.baseline != "pooled"]
        stages: dict[tuple[int, int | None], list[Path]]
        stages = {(s, None): [folder.final(slug, s) for slug in slugs] for s in plan.seeds}
        trials = [folder.trial(slug, n + 1) for slug in slugs for n in range(plan.tuning.trials)]
        stages[plan.seeds[0], plan.seeds[0]] = trials
        for (seed, held_out_by), runs in stages.items():
            parts = [
                load_part(path, "loads/") for path in map(checkpoint_of, runs) if path.exists()
            ]
            # A run notes its callbacks if they have changed its model.
            names = (name for _, fields in parts for name in fields.get("fingerprints", ()))
            would_change = parts and code_that_changes(_callbacks(plan.shared))
            if would_change or any(name.startswith(CALLBACKS) for name in names):
                now = {CALLBACKS: self._callbacks_at_start}
                check_unchanged(folder.read_fingerprints(), now, folder.path)
            if loads := {load for tensors, _ in parts for load in unpack_loads(tensors)}:
                with preserved_generators():
                    open_set = partial(self._open_set, plan, self._reader(plan), seed, held_out_by)
                    check_loads(loads, open_set, folder.path)

    def _open_set(
        self, plan: Plan, read: Reader, seed: int, held_out_by: int | None, role: Role, number: int
    ) -> Examples:
        data = self._data(plan, seed, held_out_by)
        if role is Role.CLIENT:
            return load_client(data["clients"], number, read, seed)
        given = data[name := role.name.lower()]
        return read(given[number] if role is Role.CLIENT_TEST else given, name, True)


def _called(name: str, factory: Any, seed: int, values: Mapping[str, Any]) -> Any:
    """Calls the user's `factory` for the argument `name`, with the global generators seeded."""
    try:
        inspect.signature(factory).bind(**values)
    except TypeError as error:
        wanted = ", ".join(values) or "no arguments"
        raise InputError(f"{name} must be a function of {wanted}: {error}.") from error
    with preserved_generators():
        seed_globals(seed, CPU)
        return factory(**values)


def _callbacks(options: Mapping[str, Any]) -> Any:
    """Returns the user's callbacks, except for a `TensorBoard`, of which each run gets its own."""
    given = options.get("callbacks", ())
    kept = [each for each in given if not isinstance(each, TensorBoard)]
    return given if len(kept) == len(given) else kept


def _kept(plan: Plan) -> dict[str, Any]:
    return {name: plan.shared.get(name, default) for name, default in _KEPT.items()}
