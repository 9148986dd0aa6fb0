"""The two references of a comparison: all the data in one place, and each client by itself.

Both train with plain SGD, and make as many passes over the data as the federated methods do.
Under privacy for examples, both train with DP-SGD, and spend the same target ε.
"""

import glob
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fewsync.adapters.examples import joined
from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, sgd_step
from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.experiments.prepared import PreparedRun
from fewsync.runs.folder import Record
from fewsync.simulation.options import options_among

_OF_FEDERATION = ("aggregator", "attack", "compression", "personal", "finetune_lr", "lora")


@dataclass(frozen=True, kw_only=True)
class Pooled(Algorithm):
    """Trains one model on the data of all clients, as if it were in one place."""

    def step(self, worker: Worker, gradient: Gradient) -> None:
        sgd_step(self, worker, gradient)

    def finish(self, worker: Worker) -> State:
        return {"delta": worker.y.sub_(worker.x)}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"])


@dataclass(frozen=True, kw_only=True)
class Alone(Algorithm):
    """Trains a model on each client's own data, and scores the mean over those models."""

    has_server_model = False

    def init_memory(self, x: Tensor) -> State:
        return {"own": x.clone()}

    def begin(self, worker: Worker) -> None:
        worker.y.copy_(worker.memory["own"])

    def step(self, worker: Worker, gradient: Gradient) -> None:
        sgd_step(self, worker, gradient)

    def finish(self, worker: Worker) -> State:
        worker.memory["own"].copy_(worker.y)
        # The server ignores this, but drops a client's round if it is not finite.
        return {"check": worker.y.sum(-1, keepdim=True)}

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        """Does nothing, since the clients share no model."""

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        return memory["own"]


BASELINES: dict[str, type[Algorithm]] = {"pooled": Pooled, "alone": Alone}


def for_its_algorithm(run: PreparedRun) -> PreparedRun:
    """Returns `run` as it is, unless it is a baseline, which does without federation."""
    if not isinstance(run.algorithm, Pooled | Alone):
        return run
    if (privacy := run.options["privacy"]) is not None and privacy.unit == "client":
        raise InputError(
            f"{type(run.algorithm).__name__.lower()} trains without noise, so its results would "
            "give away what the private runs protect. Run it in another folder, without privacy, "
            "or protect single examples, with privacy_unit=example."
        )
    run = run.given(
        **dict.fromkeys(_OF_FEDERATION),
        finetune_epochs=0,
        callbacks=[_without_traffic, *run.options.get("callbacks", ())],
    )
    return _pooled(run) if isinstance(run.algorithm, Pooled) else _alone(run)


def _without_traffic(record: Record, _: nn.Module) -> None:
    record.update(bytes_up=0, bytes_down=0)


def _pooled(run: PreparedRun) -> PreparedRun:
    """Gives client 0 all the examples, and in each round the work of a whole average cohort."""
    if not isinstance(run.clients, list | tuple):
        raise InputError("pooled needs all the clients at once, so pass them as a list.")
    options = options_among(run.options)
    options.check_client_count(len(run.clients))
    parts = {index: part for index, part in run.sample_of_clients().items() if part.size}
    everything = joined("the pooled data", list(parts.values()), "Leave out pooled.")
    seen = sum(part.size * options.steps(part, i) / part.batches for i, part in parts.items())
    share = min(1, (options.clients_per_round or len(parts)) / len(parts))
    steps = max(1, round(share * seen / everything.size * everything.batches))
    unset = dict.fromkeys(("clients_per_round", "sampler", "local_epochs"))
    # The other clients stay, with no data, so that each keeps its own test set.
    others: list[Any] = (
        [[]] * (len(run.clients) - 1) if run.options.get("client_test") is not None else []
    )
    run = run.given(**unset, local_steps=steps, drop_rate=0.0)
    return replace(run, clients=[everything, *others], listed=run.clients)


def _alone(run: PreparedRun) -> PreparedRun:
    """Keeps the buffers on the clients too. The cohorts are those of the other methods."""
    buffers = {id(buffer) for buffer in run.model.buffers()}
    own = [name for name, x in run.model.state_dict(keep_vars=True).items() if id(x) in buffers]
    return run.given(personal=list(map(glob.escape, own)), patience=None)
