"""The choice of an engine. It follows a rule, because a choice by timing would not repeat."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.rehearsal import steps_stacks
from fewsync.core.errors import InputError
from fewsync.simulation.engines.batched import BatchedEngine
from fewsync.simulation.engines.deferred import DeferredEngine
from fewsync.simulation.engines.engine import Engine
from fewsync.simulation.engines.factored import is_large, plain_linears
from fewsync.simulation.engines.loop import LoopEngine
from fewsync.simulation.engines.randomness import Randomness
from fewsync.simulation.engines.rewrite import convolution_bytes, rewrite
from fewsync.simulation.engines.trial import Trial
from fewsync.simulation.engines.tuned import TunedEngine
from fewsync.simulation.options import EngineName
from fewsync.simulation.replica import Replica

logger = logging.getLogger("fewsync")

# The sizes below were set from timings on a CPU; docs/performance.md has the method.
_STACK_BYTES = {"cpu": 24 << 20, "cuda": 1 << 30}
"""What a stack may hold. A larger one saves more overhead, but falls out of the cache."""
_LEAST_STACK = 3
_LEAST_CONVOLUTION_STACK = 32
_LARGE_LINEAR = 1 << 15
"""Weights in a linear layer whose factored gradient pays for itself without a stack."""
_THREADED_BYTES = 1 << 20
"""Steps that touch less than this spend their time in Python, where threads only queue."""

_ENGINES: dict[str, type[Engine]] = {
    "loop": LoopEngine,
    "tuned": TunedEngine,
    "batched": BatchedEngine,
}


@dataclass(frozen=True)
class Workload:
    """What the rule looks at, besides the model."""

    cohort: int
    client_bytes: int
    """The weights, state and activations of one client at work."""
    cores: int
    threads_asked_for: bool
    memory_budget: int | None


@dataclass(frozen=True)
class Plan:
    engine: str
    randomness: Randomness
    rewrites: Literal["none", "layout", "graph"] = "none"
    stack: int = 1
    """The most clients that train at once on one thread."""
    pads: bool = False
    """Whether clients with batches of different sizes may share a stack."""
    defers: bool = False
    """Whether large layers' updates wait for the end of the round."""
    cores: int = 1
    lanes: int = 1
    """The threads that share a cohort, and the cores."""

    def rewritten(self, replica: Replica) -> Replica:
        if self.rewrites != "none":
            rewrite(replica, trace=self.rewrites == "graph")
        return replica

    def build(self, replica: Replica) -> Engine:
        kind = DeferredEngine if self.defers else _ENGINES[self.engine]
        return kind(self.rewritten(replica), self.randomness)


class Planner:
    def __init__(
        self, new_replica: Callable[[], Replica], algorithm: Algorithm, trial: Trial, load: Workload
    ) -> None:
        self._new_replica, self._algorithm = new_replica, algorithm
        self._trial, self._load = trial, load
        replica = new_replica()
        self._module, self._device = replica.module, replica.device.type

    def plan(self, asked: EngineName) -> Plan:
        plan: Plan | str = Plan("loop", self._trial.randomness)
        if asked == "auto":
            plan = self._automatic()
        elif asked != "loop":
            plan = self._batched() if asked == "batched" else self._tuned()
        if isinstance(plan, str):
            raise InputError(f"The {asked} engine cannot run this job: {plan}. Use engine 'auto'.")
        return self._sized(plan, plain=asked == "loop")

    def _automatic(self) -> Plan:
        batched = self._why_not_stack() or self._batched()
        if isinstance(batched, Plan):
            return batched
        plan: Plan | str = "nothing to tune"
        large = any(x.weight.numel() >= _LARGE_LINEAR for x in plain_linears(self._module))
        if self._device == "cpu" and (large or convolution_bytes(self._module)):
            plan = self._tuned()
        if isinstance(plan, str):
            plan = Plan("loop", self._trial.randomness)
        news = plan.engine == "loop" and self._load.cohort > 1
        logger.log(
            logging.WARNING if news else logging.INFO,
            "fewsync: clients train one at a time, on the %s engine: %s.",
            plan.engine,
            batched,
        )
        return plan

    def _why_not_stack(self) -> str | None:
        if any(isinstance(part, nn.RNNBase) for part in self._module.modules()):
            return "recurrent layers cannot be batched"
        kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
        convolves = any(isinstance(part, kinds) for part in self._module.modules())
        if convolves and self._stack_room() < _LEAST_CONVOLUTION_STACK:
            return "batching these convolutions gains nothing"
        if self._stack_room() < _LEAST_STACK:
            return "the model is too large to gain from batching"
        return "there is one client a round" if self._load.cohort == 1 else None

    def _stack_room(self) -> int:
        return _STACK_BYTES[self._device] // self._load.client_bytes

    def _batched(self) -> Plan | str:
        plan = Plan("batched", self._trial.randomness, stack=max(2, self._stack_room()))
        if plan.randomness is Randomness.GLOBAL:
            return "the model makes random draws other than plain dropout"
        if not steps_stacks(self._algorithm):
            return "the algorithm mixes the workers of a stack (reduce over the last axis only)"
        engine = plan.build(self._new_replica())
        if objection := self._trial.objection(engine):
            return f"the model cannot be batched ({objection})"
        # Padding shows wherever examples influence one another. In BatchNorm they are known to, so
        # that is not left to a trial, which under autocast must be lenient.
        norms = (part for part in self._module.modules() if isinstance(part, _BatchNorm))
        if not any(norm.training for norm in norms):
            plan = replace(plan, pads=self._trial.objection(engine, padded=True) is None)
        large = any(map(is_large, plain_linears(self._module)))
        if self._device == "cpu" and self._algorithm.only_descends and large:
            deferring = replace(plan, defers=True)
            if self._trial.objection(deferring.build(self._new_replica())) is None:
                return deferring
        return plan

    def _tuned(self) -> Plan | str:
        plan = Plan("tuned", self._trial.randomness)
        candidates = [plan]
        # Channels-last speeds up the work on activations, but reorders the filters at every step.
        filters = convolution_bytes(self._module)
        if self._device == "cpu" and 0 < 10 * filters < self._load.client_bytes:
            candidates.insert(0, replace(plan, rewrites="layout"))
            if plan.randomness is not Randomness.GLOBAL:  # Tracing would freeze its draws.
                candidates.insert(0, replace(plan, rewrites="graph"))
        for candidate in candidates:
            try:
                engine = candidate.build(self._new_replica())
            except Exception:  # Tracing fails in many ways, and each means the same.
                continue
            if not (objection := self._trial.objection(engine)):
                return candidate
        return str(objection)

    def _sized(self, plan: Plan, plain: bool) -> Plan:
        """Add the threads, and fit the clients at work into the user's budget."""
        load = self._load
        cores, lanes = load.cores, min(load.cores, load.cohort)
        if not load.threads_asked_for:
            step_bytes = min(plan.stack, -(-load.cohort // cores)) * load.client_bytes
            if plain or self._device != "cpu":
                lanes = 1
            elif step_bytes < _THREADED_BYTES:
                cores = lanes = 1
        if plan.randomness is Randomness.GLOBAL:
            lanes = 1
        stack = plan.stack
        if load.memory_budget is not None:
            room = max(1, load.memory_budget // load.client_bytes)
            lanes = min(lanes, room)
            stack = min(stack, room // lanes)
        return replace(plan, cores=cores, lanes=lanes, stack=stack)
