"""Checks whether the methods were given the same problem."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fewsync.reports.methods import Method, data_differs, written
from fewsync.reports.runs import Status, StoredRun

# These settings define the problem. `_SIMULATED` and `_THREATS` are read from a run's identity, and
# `_CONFIGURED` from its configuration.
_SIMULATED = ("clients", "clients_per_round", "sampler", "drop_rate", "augment")
_THREATS = (
    *("privacy.epsilon", "privacy.noise_multiplier", "privacy.delta"),
    *("attack", "attack.scale", "attack.z"),
)
_CONFIGURED = (
    *("dataset", "data", "target", "client_column", "ignore", "task", "test_share"),
    *("max_clients", "validation_share", "model", "start_from"),
    *("partition", "dirichlet_alpha", "shards_per_client", "client_test_share"),
)


def _conditions(run: StoredRun) -> dict[str, Any]:
    recorded = run.config | run.identity
    conditions = {name: recorded.get(name) for name in _SIMULATED}
    conditions["clients_per_round"] = conditions["clients_per_round"] or conditions["clients"]
    conditions["augment"] = bool(conditions["augment"])
    conditions |= {name: run.identity.get(name) for name in _THREATS}
    conditions["hostile clients"] = len(run.identity.get("attack.clients", ()))
    if run.config:
        conditions |= {name: run.settings.get(name) for name in _CONFIGURED}
    return conditions


def mismatch(methods: Sequence[Method], *, in_length: bool = True) -> str | None:
    """Returns a sentence on how the runs differ apart from their method, or None if they do not.

    With `in_length`, a different number of rounds counts as a difference.
    """
    runs = [run for method in methods for run in method.runs]
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        for name, value in _conditions(run).items():
            values[name][written(value)] = None
        if in_length and (run.config or run.status is Status.FINISHED):
            values["rounds"][written(run.planned)] = None
    found = [f"{name} ({', '.join(seen)})" for name, seen in values.items() if len(seen) > 1]
    structures = {str(run.identity.get("the model's structure")) for run in runs if run.identity}
    if len(structures) > 1 and len(values["model"]) < 2:
        found.append("the model's structure")
    if data_differs(runs):
        found.append("the clients' data")
    if not found:
        return None
    return f"These runs are not comparable: they differ in {'; '.join(found)}."
