"""`LocalOptimizer`: an algorithm behind the interface of a torch optimizer."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fewsync.algorithms.interface import Algorithm
from fewsync.core.buffers import shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import structure_of, trainable_parameters
from fewsync.core.ranks import launched_ranks
from fewsync.core.seeding import GeneratorStates
from fewsync.core.settings import Count, checked, settings_of
from fewsync.core.state import cloned
from fewsync.core.version import FORMAT
from fewsync.distributed import checks
from fewsync.distributed.inner import InnerState, InnerStepper
from fewsync.distributed.link import Link, failures_explained
from fewsync.distributed.live_weights import LiveWeights
from fewsync.distributed.member import Member, SyncStats
from fewsync.distributed.stepping import Backward, RuleStepper, Stepper
from fewsync.rounds.compress import Compression, codec_for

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
        inner: A torch optimizer to take the local steps, in place of the algorithm's worker rule.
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
            checks.check_inner(algorithm)
            for inner_group in inner.param_groups:
                checks.check_group(inner_group, set(self._trainable), own_rule=False)
            self._inner, self.defaults, self.state = inner, inner.defaults, inner.state

        self._codec = codec_for(compression)
        self._ranks = launched_ranks(self._trainable[0].device, group)
        self._link = Link(self._ranks, checked("bucket_bytes", bucket_bytes, Count))
        self._site = checks.site_of(model, self._ranks)
        checks.check_algorithm(algorithm, self._ranks)
        self._identity = {
            "algorithm": type(algorithm).__name__,
            "inner": inner and type(inner).__name__,
            "the model's structure": structure_of(model),
        }
        shared = settings_of("algorithm", algorithm) | self._identity
        shared |= {"compression": compression, "bucket_bytes": bucket_bytes}
        shared |= {"inner_state": inner_state, "parameter groups": len(self.param_groups)}
        self._ranks.check_agreement(shared)
        with failures_explained():
            self._ranks.copy_from_first([*model.parameters(), *model.buffers()])

        # Until the first step, the model may still be moved, or have weights loaded.
        self._member: Member | None = None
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
        return SyncStats() if self._member is None else self._member.stats

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a local step, and then synchronise if the window is over."""
        replaced = self._is_new() and self._start()
        member, loss, generators = self._joined(), None, None
        if closure is not None:
            generators = GeneratorStates(member.x.device)
            with torch.enable_grad():
                loss = closure()
        if replaced and closure is None:
            logger.warning(
                "fewsync: rank %d skips its first step, whose gradient was taken at weights other "
                "than rank 0's.",
                self._ranks.rank,
            )
        elif not getattr(self, "found_inf", False):
            member.step(Backward(getattr(self, "grad_scale", None), closure, loss, generators))
        member.progress.ticks += 1
        if member.progress.ticks >= member.window_length(self.sync_every):
            member.sync(finished=False)
        return loss

    def sync(self) -> None:
        """End the window now. Every rank must call this at the same point."""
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

        It is for evaluating or saving in mid-window. Nothing is sent, so one rank alone may use it.
        """
        if self._is_new():
            yield self._model
            return
        with torch.no_grad():
            member = self._joined()
            y, buffers = member.weights.y.clone(), cloned(shared_buffers(self._model))
            member.show(member.x, member.buffers)
        try:
            yield self._model
        finally:
            member.show(y, buffers)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. As with any optimizer, save the model's own state dict beside it."""
        with self._on_masters():
            saved = super().state_dict() if self._inner is None else self._inner.state_dict()
        training = self._loaded
        if training is None and self._member is not None:
            training = self._joined().state_dict()
        own = {"format_version": FORMAT, "rank": self._ranks.rank, "training": training}
        return saved | {"fewsync": own | {"identity": self._identity}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Carry on from `state_dict`. The model's weights may be loaded before or after."""
        own = checks.check_saved(state_dict, self._identity, self._ranks.rank)
        rest = copy.deepcopy({name: part for name, part in state_dict.items() if name != "fewsync"})
        self._member = None
        if self._inner is None:
            super().load_state_dict(rest)
            self._groups = self.__dict__.pop("param_groups")  # torch writes past the property
        else:
            # torch would round the state of a half-precision parameter, so it goes to the master.
            self._member = self._new_member() if own["training"] else None
            with self._on_masters():
                self._inner.load_state_dict(rest)
            self.state = self._inner.state
        self._loaded = copy.deepcopy(own["training"])

    def _is_new(self) -> bool:
        return self._member is None and self._loaded is None

    @torch.no_grad()
    def _sync(self, finished: bool) -> bool:
        if self._is_new():
            self._start()
        return self._joined().sync(finished)

    def _start(self) -> bool:
        """Begin from rank 0's weights as they now stand. Returns whether this rank's differed."""
        own = cloned(shared_buffers(self._model))
        common = cloned(own)
        with failures_explained():
            replaced = self._ranks.copy_from_first(list(self._model.parameters()))
            self._ranks.copy_from_first(list(common.values()))
        self._member = self._new_member()
        self._member.start(common)
        if not replaced:  # Its first batch has already moved its statistics, and must count.
            self._member.show(self._member.x, own)
        return replaced

    def _joined(self) -> Member:
        """The rank's state, up to date with the model."""
        if self._member is None:
            self._member = self._new_member()
        self._member.weights.pull(everything=self._loaded is not None)
        if self._loaded is not None:
            self._member.load_state_dict(self._loaded)
            self._loaded = None
        return self._member

    def _new_member(self) -> Member:
        algorithm, model = self._algorithm, self._model
        weights = LiveWeights(self._named)
        stepper: Stepper = RuleStepper(algorithm, weights, model)
        if self._inner is not None:
            local_steps = checks.check_inner(algorithm)
            stepper = InnerStepper(local_steps, weights, self._inner, self._inner_state)
        transport = self._ranks, self._site, self._link, self._codec
        return Member(algorithm, model, weights, stepper, lambda: self.param_groups, *transport)

    def _on_masters(self) -> AbstractContextManager[None]:
        stepper = self._member and self._member.stepper
        return stepper.on_masters() if isinstance(stepper, InnerStepper) else nullcontext()
