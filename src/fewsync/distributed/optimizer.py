"""`LocalOptimizer`: an algorithm behind the interface of a torch optimizer."""

import copy
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.local_steps import LocalSteps, for_inner_optimizer
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import structure_of, trainable_parameters
from fewsync.core.ranks import launched_ranks
from fewsync.core.settings import Count, checked, settings_of
from fewsync.core.state import cloned
from fewsync.core.version import FORMAT
from fewsync.distributed import checks
from fewsync.distributed.closure import Closure
from fewsync.distributed.driver import Driver, SyncStats
from fewsync.distributed.inner import InnerOptimizer, InnerState
from fewsync.distributed.transport import Transport, failures_explained, shapes_of
from fewsync.rounds.aggregate import Aggregator
from fewsync.rounds.compress import Compression
from fewsync.rounds.weights import FlatWeights

logger = logging.getLogger("fewsync")


class LocalOptimizer(Optimizer):
    """Takes local steps, and synchronises with the other ranks after every `sync_every`.

    It takes the place of DistributedDataParallel. Every rank makes one, and calls `finish` after
    its last step. With no process group, and outside `torchrun`, it is a one-worker run.

    >>> import fewsync
    >>> model = nn.Linear(4, 1)
    >>> optimizer = LocalOptimizer(model, fewsync.LocalAdam(lr=1e-3), sync_every=32)
    >>> for batch in torch.randn(100, 8, 4):
    ...     optimizer.zero_grad()
    ...     model(batch).square().mean().backward()
    ...     optimizer.step()
    >>> optimizer.finish()
    >>> optimizer.stats.syncs
    4

    Args:
        model: The model, whole on each rank. All ranks start from rank 0's weights.
        algorithm: The same object that `simulate` takes.
        sync_every: Calls of `step` between syncs.
        inner: A torch optimizer to take the local steps, in place of the algorithm's `step`.
        inner_state: Whether a sync averages that optimizer's state. By default, as the algorithm
            would its own, and otherwise each rank keeps it.
        param_groups: As for any optimizer, with their own `lr` and `weight_decay`.
        group: The ranks to synchronise with. By default, all.
        compression: Of what is sent: "bf16", or "int8" with error feedback.
        bucket_bytes: The most that is sent in one collective call.
    """

    # With this, a GradScaler calls `step` even when it overflowed, and every rank reaches its sync.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        algorithm: Algorithm,
        *,
        sync_every: int,
        inner: Optimizer | None = None,
        inner_state: InnerState | None = None,
        param_groups: Iterable[dict[str, Any]] | None = None,
        group: "dist.ProcessGroup | None" = None,
        compression: Compression | None = None,
        bucket_bytes: int = 64 << 20,
    ) -> None:
        checks.check_model(model)
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm must be such as fewsync.LocalAdam(), not {algorithm!r}.")
        self.sync_every: int = checked("sync_every", sync_every, Count)
        self._model, self._algorithm = model, algorithm
        self._inner: Optimizer | None = None
        self._inner_state = checked("inner_state", inner_state, InnerState | None)
        self._named = trainable_parameters(model)
        self._trainable = list(self._named.values())
        defaults = {"lr": algorithm.lr, "weight_decay": algorithm.weight_decay}
        if inner is None and inner_state is not None:
            raise InputError("inner_state is about an inner optimizer, and none was given.")
        if inner is not None and param_groups is not None:
            raise InputError("Give the parameter groups to the inner optimizer.")
        super().__init__(self._trainable if param_groups is None else param_groups, defaults)
        if inner is not None:
            self._algorithm = for_inner_optimizer(algorithm)
            for inner_group in inner.param_groups:
                checks.check_group(inner_group, set(self._trainable), own_rule=False)
            self._inner, self.defaults, self.state = inner, inner.defaults, inner.state

        self._aggregator = Aggregator(compression, algorithm.packings())
        self._ranks = launched_ranks(self._trainable[0].device, group)
        self._transport = Transport(self._ranks, checked("bucket_bytes", bucket_bytes, Count))
        self._site = checks.site_of(model, self._ranks)
        checks.check_algorithm(algorithm, self._ranks)
        parameters = [(tuple(p.shape), p.dtype, p.requires_grad) for p in model.parameters()]
        self._identity = {
            "algorithm": type(algorithm).__name__,
            "inner": inner and type(inner).__name__,
            "the shape of the model's parameters": zlib.crc32(str(parameters).encode()),
        }
        # This covers buffers too, which training may resize. Only version 0.1 saved it.
        self._structure = {"the model's structure": structure_of(model)}
        shared = settings_of("algorithm", algorithm) | self._structure | self._identity
        shared |= {"compression": compression, "bucket_bytes": bucket_bytes}
        shared |= {"inner_state": inner_state, "parameter groups": len(self.param_groups)}
        self._ranks.check_agreement(shared)
        with failures_explained():
            self._ranks.copy_from_first([*model.parameters(), *model.buffers()])

        # Until the first step, the model may still be moved, or have weights loaded.
        self._driver: Driver | None = None
        self._loaded: dict[str, Any] | None = None

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The inner optimizer's, if there is one, so a scheduler may be given either."""
        return self._groups if self._inner is None else self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            checks.check_group(self.param_groups[-1], set(self._trainable), self._inner is None)
        except InputError:
            self.param_groups.pop()
            raise

    @property
    def stats(self) -> SyncStats:
        """This rank's syncs, bytes sent and seconds spent waiting."""
        if self._loaded is not None:
            return SyncStats(**self._loaded["stats"])
        return SyncStats() if self._driver is None else self._driver.stats

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """The inner optimizer's, if there is one, which may have more to clear."""
        clear = super().zero_grad if self._inner is None else self._inner.zero_grad
        clear() if set_to_none is None else clear(set_to_none=set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a local step, and then synchronise if the round is over."""
        replaced = self._is_new() and self._start()
        driver = self._current_driver()
        evaluated = None if closure is None else Closure(closure, driver.weights.y.device)
        if replaced and closure is None:
            logger.warning(
                "fewsync: rank %d skips its first step, whose gradient was taken at weights other "
                "than rank 0's.",
                self._ranks.rank,
            )
        elif not getattr(self, "found_inf", False):
            driver.step(evaluated, getattr(self, "grad_scale", None))
        driver.ticks += 1
        if driver.ticks >= driver.round_length(self.sync_every):
            driver.sync(finished=False)
        return evaluated and evaluated.loss

    def sync(self) -> None:
        """End the round now. Every rank must call this at the same point."""
        self._sync(finished=False)

    def finish(self) -> None:
        """Call after the last step. Every rank then holds the same model.

        Ranks may take different numbers of steps: one that is done waits here, taking part in the
        others' syncs without counting in them.
        """
        while not self._sync(finished=True):
            pass

    @contextmanager
    def shared_model(self) -> Iterator[nn.Module]:
        """Within this, the model has the weights of the last sync, which all ranks share.

        It is for evaluating or saving in mid-round. Nothing is sent, so one rank alone may use it.
        """
        if self._is_new():
            yield self._model
            return
        with torch.no_grad():
            driver = self._current_driver()
            driver.weights.pull()
            y, buffers = driver.weights.y.clone(), cloned(shared_buffers(self._model))
            shared = {name: b for name, b in driver.server.buffers.items() if name in buffers}
            driver.show(driver.server.x, shared)
        try:
            yield self._model
        finally:
            driver.show(y, buffers)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. As with any optimizer, save the model's own state dict beside it."""
        with self._on_masters():
            saved = super().state_dict() if self._inner is None else self._inner.state_dict()
        training = self._loaded
        if training is None and self._driver is not None:
            training = self._driver.state_dict()
        own = {"format_version": FORMAT, "rank": self._ranks.rank, "training": training}
        return saved | {"fewsync": own | {"identity": self._identity}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Carry on from `state_dict`. The model's weights may be loaded before or after."""
        own = checks.check_saved(state_dict, self._identity | self._structure, self._ranks.rank)
        rest = copy.deepcopy({name: part for name, part in state_dict.items() if name != "fewsync"})
        self._driver = None
        if self._inner is None:
            super().load_state_dict(rest)
            self._groups = self.__dict__.pop("param_groups")  # torch writes past the property
        else:
            # torch would round the state of a half-precision parameter, so it goes to the master.
            self._driver = self._new_driver() if own["training"] else None
            with self._on_masters():
                self._inner.load_state_dict(rest)
            self.state = self._inner.state
        self._loaded = copy.deepcopy(own["training"])

    def _is_new(self) -> bool:
        return self._driver is None and self._loaded is None

    @torch.no_grad()
    def _sync(self, finished: bool) -> bool:
        if self._is_new():
            self._start()
        return self._current_driver().sync(finished)

    def _start(self) -> bool:
        """Begin from rank 0's weights as they now stand. Returns whether this rank's differed."""
        own = cloned(shared_buffers(self._model))
        # A first batch may have made or resized a buffer on only some ranks.
        first, *others = self._transport.gather_objects(shapes_of(own))
        common = {n: own[n].clone() for n in first if all(o.get(n) == first[n] for o in others)}
        with failures_explained():
            replaced = self._ranks.copy_from_first(list(self._model.parameters()))
            self._ranks.copy_from_first(list(common.values()))
        self._driver = self._new_driver()
        self._driver.start(common)
        if not replaced:  # Its first batch has already moved its statistics, and must count.
            set_buffers(self._model, own)
        return replaced

    def _current_driver(self) -> Driver:
        """A state dict is taken in only now, when the model's weights have been loaded too."""
        self._driver = self._driver or self._new_driver()
        if self._loaded is not None:
            self._driver.load_state_dict(self._loaded)
            self._loaded = None
        return self._driver

    def _new_driver(self) -> Driver:
        algorithm, inner = self._algorithm, None
        weights = FlatWeights(self._named, module=self._model)
        if self._inner is not None:
            assert isinstance(algorithm, LocalSteps)
            inner = InnerOptimizer(algorithm, weights, self._inner, self._inner_state)
        sending = self._transport, self._site, self._aggregator
        return Driver(algorithm, self._model, weights, inner, lambda: self.param_groups, *sending)

    def _on_masters(self) -> AbstractContextManager[None]:
        inner = self._driver and self._driver.inner
        return inner.on_masters() if inner else nullcontext()
