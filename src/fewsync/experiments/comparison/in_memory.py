"""A comparison of Python objects, as `fewsync.compare` receives them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import torch
from torch import nn

from fewsync.adapters.batch import CPU
from fewsync.adapters.examples import Batching, Examples, Reader, TensorExamples
from fewsync.algorithms.catalogue import algorithm
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.seeding import Purpose, derive, preserved_generators, seed_globals
from fewsync.core.storage import load_part
from fewsync.core.version import FORMAT
from fewsync.experiments.comparison.experiment import Experiment, Terms, check_adds_to
from fewsync.experiments.comparison.held_out import hold_out, opened, pooled
from fewsync.experiments.comparison.plan import PlannedMethod, Tuning, default_space
from fewsync.experiments.comparison.pool import processes_for
from fewsync.experiments.comparison.search import Point, dimension, samples
from fewsync.experiments.comparison.variation import shown
from fewsync.experiments.dry_run import last_record, quiet
from fewsync.experiments.resolving import LOCAL_WORK
from fewsync.experiments.variants import with_settings
from fewsync.migration import comparisons as format1
from fewsync.rounds.privacy import checked_privacy
from fewsync.runs.comparison import FROM_PYTHON, ComparisonFolder
from fewsync.runs.descriptions import Outcome, write_outcome
from fewsync.runs.files import blamed_on
from fewsync.runs.folder import RunFolder, checkpoint_of
from fewsync.simulation.fingerprint import (
    CALLBACKS,
    check_unchanged,
    code_that_changes,
    fingerprint,
    fingerprints,
)
from fewsync.simulation.loads import Role, check_loads, sampled_checksum, unpack_loads
from fewsync.simulation.options import FREE_ON_RESUME
from fewsync.simulation.population import load_client
from fewsync.simulation.result import Callback, DivergedError, Result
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

_FREE = FREE_ON_RESUME - {"metrics"} | {"device", "callbacks"}
_DATA = ("test", "validation", "client_test")
_LAZY_CLIENTS_SEEN, _EXAMPLES_SEEN = 4, 64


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
    gone = LOCAL_WORK if LOCAL_WORK & changes.keys() else ()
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
        if name in varied or (name in LOCAL_WORK and LOCAL_WORK & set(varied)):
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


class Spec(NamedTuple):
    """The description of one trial or final run."""

    algorithm: Algorithm
    options: dict[str, Any]
    seed: int
    is_trial: bool


@dataclass
class InMemory(Experiment):
    """An `Experiment` whose model, clients and algorithms are Python objects."""

    model: Any
    clients: Any
    options: dict[str, Any]
    """The keyword arguments for `simulate`."""
    arguments: dict[str, Any]
    """The keyword arguments besides `seed` for `clients`, if that is a function."""
    folder: ComparisonFolder
    methods: list[PlannedMethod]
    seeds: list[int]
    rounds: int
    tuning: Tuning
    measure: str
    maximises: bool
    threads: int
    """The number of threads for each run, unless `options` sets `workers`."""
    _dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    _last: dict[tuple[int, bool], tuple[Sequence[Any], dict[str, Any]]] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        self.scores_clients = self.options.get("client_test") is not None
        self.privacy = checked_privacy(self.options.get("privacy"))
        self._is_made = callable(self.clients) and not hasattr(self.clients, "__getitem__")
        if self._is_made:
            try:
                inspect.signature(self.clients).bind(seed=0, **self.arguments)
            except TypeError as error:
                names = ", ".join(["seed", *self.arguments])
                raise InputError(f"clients must be a function of {names}: {error}.") from error
        elif self.arguments:
            raise InputError(
                f"{min(self.arguments)} is no option of simulate, so to vary it, clients must be "
                "a function of seed and of it."
            )
        self._callbacks_at_start = fingerprint(self.options.get("callbacks", ()))
        model = self._model(self.seeds[0])
        device = self.options.get("device") or next((p.device for p in model.parameters()), CPU)
        self._is_on_cpu = str(device).startswith("cpu")
        if self._is_on_cpu and self.options.get("workers", "auto") == "auto":
            self.options = self.options | {"workers": self.threads}

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name != "_reader"} | {"_last": {}}

    def algorithm(self, method: PlannedMethod) -> Algorithm:
        return configured(method, {})[0]

    def trial_spec(self, method: PlannedMethod, point: Point) -> Spec:
        return Spec(*configured(method, point), self.seeds[0], is_trial=True)

    def final_spec(self, method: PlannedMethod, point: Point, seed: int) -> Spec:
        return Spec(*configured(method, point), seed, is_trial=False)

    def train(self, spec: Spec, folder: Path, callback: Callback) -> None:
        torch.set_default_dtype(self._dtype)  # Another process starts with float32.
        rounds = self.tuning.tuning_rounds if spec.is_trial else self.rounds
        callbacks = [*(() if spec.is_trial else self.options.get("callbacks", ())), callback]
        saved = RunFolder(
            folder, self.is_private, is_in_comparison=True, not_private=self.not_private
        )
        try:
            self._simulate(spec, rounds=rounds, checkpoint=saved, resume=True, callbacks=callbacks)
        except DivergedError as error:
            write_outcome(folder, Outcome(rounds=rounds, diverged=True, message=str(error)))
        else:
            write_outcome(folder, Outcome(rounds=rounds))

    def check_starts(self, method: PlannedMethod) -> None:
        point = {} if method.is_open else samples(method.space)[0]
        brief = {"rounds": 1, "local_steps": 1, "engine": "loop", "workers": 1, "callbacks": ()}
        brief |= dict.fromkeys(("local_epochs", "checkpoint_every"))
        is_first = method is self.methods[0]
        if is_first:  # The real runs are silenced, so show their warnings once here.
            final = self.final_spec(method, point, self.seeds[0])
            last_record(partial(self._simulate, final, **brief))
        spec = self.trial_spec(method, point)._replace(is_trial=self.tuning.trials > 0)
        with quiet():
            record = last_record(partial(self._simulate, spec, **brief))
        key = self.measure.replace("validation", "client") if self.scores_clients else self.measure
        if spec.is_trial and not isinstance(record.get(key), float):
            known = [n for n, v in record.items() if n.startswith(key[:6]) and isinstance(v, float)]
            raise InputError(
                f"Trials record no single number as {key}, so it cannot judge them. They have: "
                f"{', '.join(known)}."
            )

    def _simulate(self, spec: Spec, **changes: Any) -> Result:
        model = self._model(spec.seed)
        clients, data = self._data(spec.seed, spec.is_trial)
        options = overlaid(self.options, spec.options) | data
        if spec.is_trial:
            options |= {"test": None, "patience": None, "eval_every": self.tuning.eval_every}
        privacy = checked_privacy(options.get("privacy"))
        if privacy is not None and changes["rounds"] != self.rounds:
            # A shorter run stands in for the full one, and so has its noise.
            rate = (options.get("clients_per_round") or len(clients)) / len(clients)
            multiplier = privacy.multiplier(min(rate, 1), self.rounds)
            options["privacy"] = replace(privacy, epsilon=None, noise_multiplier=multiplier)
        options |= {"seed": spec.seed, "distributed": False} | changes
        return simulate(model, clients, spec.algorithm, **options)

    def _model(self, seed: int) -> nn.Module:
        model = self.model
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

    @cached_property
    def _reader(self) -> Reader:
        given = {n: self.options[n] for n in ("batch_size", "drop_last") if n in self.options}
        given |= {"batch_size": None} if given.get("batch_size") == "full" else {}
        batching = Batching(**{"batch_size": OPTIONS["batch_size"]} | given)
        model = self._model(self.seeds[0])
        return Reader(model, CPU, batching, sorted(given), self.options.get("collate_fn"))

    def _data(self, seed: int, is_trial: bool) -> tuple[Sequence[Any], dict[str, Any]]:
        """Returns the clients, and the options that hold a trial's held-out data.

        The last result is cached, since consecutive runs tend to share it.
        """
        if (seed, is_trial) in self._last:
            return self._last[seed, is_trial]
        with preserved_generators():
            seed_globals(derive(seed, Purpose.LOADING), CPU)
            clients = self.clients(seed=seed, **self.arguments) if self._is_made else self.clients
            if isinstance(clients, Mapping) or not hasattr(clients, "__getitem__"):
                raise InputError(f"clients must be a sequence, not {type(clients).__name__}.")
            changes: dict[str, Any] = {}
            if is_trial and (self.scores_clients or self.options.get("validation") is None):
                clients, parts = hold_out(clients, self._reader, self.tuning.tuning_share, seed)
                changes = (
                    {"client_test": parts} if self.scores_clients else {"validation": pooled(parts)}
                )
        self._last = {(seed, is_trial): (clients, changes)}
        return clients, changes

    def _opened(self, seed: int) -> list[Examples]:
        clients = self._data(seed, False)[0]
        return list(opened(clients, self._reader, seed, _LAZY_CLIENTS_SEEN).values())

    def code_fingerprints(self) -> dict[str, int]:
        options = {f"the {name} option": value for name, value in self._settings().items()}
        found = {CALLBACKS: fingerprint(self.options.get("callbacks", ()))}
        for seed in self.seeds:
            model = {f"the model of seed {seed}, or its weights,": self._model(seed)}
            found |= fingerprints(model | (options if seed == self.seeds[0] else {}))
        return found | {f"the method {m.label}": fingerprint(m.as_written()) for m in self.methods}

    def sets(self) -> Iterator[tuple[str, list[Examples]]]:
        """Yields each part of the data with its name in messages.

        Only a few lazy clients are read.
        """
        for seed in self.seeds if self._is_made else self.seeds[:1]:
            yield f"the data of seed {seed}", self._opened(seed)
        for name in _DATA:
            given = self.options.get(name)
            sets = given if name == "client_test" and given is not None else [given]
            read = partial(self._reader, name=f"the {name} set", is_scored=True)
            yield f"the {name} data", [read(each) for each in sets if each is not None]

    def data_fingerprints(self) -> dict[str, int]:
        with preserved_generators():
            found = {"the number of clients": len(self._data(self.seeds[0], False)[0])}
            for name, sets in self.sets():
                batchings = [each.batching for each in sets]
                found[name] = fingerprint([sampled_checksum(sets, _EXAMPLES_SEEN), batchings])
        return found

    def format_1_fingerprints(self) -> dict[str, int]:
        things = [(f"the {name} option", value) for name, value in self._settings().items()]
        things += [(f"the method {method.label}", method.as_written()) for method in self.methods]
        models = ((f"the model of seed {s}, or its weights,", self._model(s)) for s in self.seeds)
        with preserved_generators():
            return format1.of_objects(chain(things, models), self.sets())

    def check_stored_runs(self) -> None:
        slugs, trials = [method.slug for method in self.methods], range(self.tuning.trials)
        stages = {(s, False): [self.folder.final(slug, s) for slug in slugs] for s in self.seeds}
        stages[self.seeds[0], True] = [self.folder.trial(m, n + 1) for m in slugs for n in trials]
        for (seed, is_trial), runs in stages.items():
            parts = [
                load_part(path, "loads/") for path in map(checkpoint_of, runs) if path.exists()
            ]
            # A run notes its callbacks if they have changed its model.
            names = (name for _, fields in parts for name in fields.get("fingerprints", ()))
            would_change = parts and code_that_changes(self.options.get("callbacks", ()))
            if would_change or any(name.startswith(CALLBACKS) for name in names):
                now = {CALLBACKS: self._callbacks_at_start}
                check_unchanged(self.folder.read_fingerprints(), now, self.folder.path)
            if loads := {load for tensors, _ in parts for load in unpack_loads(tensors)}:
                with preserved_generators():
                    check_loads(loads, partial(self._open_set, seed, is_trial), self.folder.path)

    def _open_set(self, seed: int, is_trial: bool, role: Role, number: int) -> Examples:
        clients, changes = self._data(seed, is_trial)
        if role is Role.CLIENT:
            return load_client(clients, number, self._reader, seed)
        given = (self.options | changes)[name := role.name.lower()]
        return self._reader(given[number] if role is Role.CLIENT_TEST else given, name, True)

    def _settings(self) -> dict[str, Any]:
        return {n: v for n, v in (OPTIONS | self.options).items() if n not in (*_FREE, *_DATA)}

    def _terms(self) -> Terms:
        settings = {name: repr(shown(value)) for name, value in self._settings().items()}
        settings |= self.tuning.model_dump() | {"tuning_measure": self.measure}
        settings["tuning_goal"] = "max" if self.maximises else "min"
        methods = {
            m.label: {n: repr(shown(v)) for n, v in m.as_written().items()} for m in self.methods
        }
        has_budget = getattr(self.options.get("privacy"), "epsilon", None) is not None
        return Terms(settings, methods, self.seeds, self.rounds, has_budget)

    def to_toml(self) -> str:
        header = "# Written by fewsync.compare. Call it again with the same out to carry on.\n"
        values = {"format_version": FORMAT, FROM_PYTHON: True} | self._terms()._asdict()
        return header + tomli_w.dumps(values)

    def check_adds_to_stored(self) -> None:
        stored = self.folder.read_plan()
        if not stored.get(FROM_PYTHON):
            raise InputError(f"The command made {self.folder.path}. Use another folder.")
        with blamed_on(self.folder.plan_path):
            terms = Terms(*(stored[name] for name in Terms._fields))
            check_adds_to(terms, self._terms(), self.folder)

    def processes(self) -> int:
        if not self._is_on_cpu:
            return 1
        with preserved_generators():
            held = [e.whole for e in self._opened(self.seeds[0]) if isinstance(e, TensorExamples)]
        size = sum(x.numel() * x.element_size() for whole in held for x in whole.tensors)
        return processes_for(self.options["workers"], size)


def stored_tuning_rounds(folder: ComparisonFolder) -> int | None:
    """Returns the `tuning_rounds` that `fewsync.compare` stored in `folder`, if there is one."""
    stored = folder.read_plan() if folder.has_plan() else {}
    with blamed_on(folder.plan_path):
        return int(stored["settings"]["tuning_rounds"]) if stored.get(FROM_PYTHON) else None
