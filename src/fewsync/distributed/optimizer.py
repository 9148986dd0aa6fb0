"""`LocalOptimizer`: an algorithm behind the interface of a torch optimizer."""

import copy
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Annotated, Any, Literal, Never

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.local_steps import LocalSteps, for_inner_optimizer
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import structure_of, trainable_parameters
from fewsync.core.ranks import Ranks, launched_ranks
from fewsync.core.settings import Count, Positive, Range, checked, settings_of
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.distributed import checkpoints, checks
from fewsync.distributed.client import LocalClient
from fewsync.distributed.closure import Closure
from fewsync.distributed.driver import Driver, SyncStats
from fewsync.distributed.exchange import Status, exchange, gather_statuses, shapes_of
from fewsync.distributed.inner import InnerOptimizer, InnerState
from fewsync.distributed.link import Link
from fewsync.distributed.overlap import check_can_overlap
from fewsync.distributed.pace import Pace, Times
from fewsync.distributed.rates import settings_of_groups
from fewsync.distributed.sums import Summation
from fewsync.rounds.compress import Compression, Uplink
from fewsync.rounds.personal import checked_patterns, personalise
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
        sync_every: Calls of `step` between syncs. With "auto", as few as keep waiting to a tenth
            of the time, and fewer on a slower rank.
        inner: A torch optimizer to take the local steps, in place of the algorithm's `step`.
        inner_state: Whether a sync averages that optimizer's state. By default, as the algorithm
            would its own, and otherwise each rank keeps it.
        param_groups: As for any optimizer, with their own `lr` and `weight_decay`.
        group: The ranks to synchronise with. By default, all.
        compression: Of what is sent: "bf16", or "int8" with error feedback.
        bucket_bytes: The most that is sent to a rank at once.
        overlap: Steps for which a sync travels while training goes on, at most `sync_every`.
        timeout: Seconds of silence from a rank, after which a sync fails. A transfer that is moving
            may take longer. By default the process group's, or 60 with a lighthouse.
        lighthouse: The "host:port" of a torchft lighthouse. Each process is then a site that may
            join late, die or come back, and no process group is used.
        personal: Shell patterns on the state dict's names, as for `simulate`. Each rank trains and
            keeps its own copy of those parameters and buffers, and never sends it.
    """

    # With this, a GradScaler calls `step` even when it overflowed, and every rank reaches its sync.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        algorithm: Algorithm,
        *,
        sync_every: int | Literal["auto"],
        inner: Optimizer | None = None,
        inner_state: InnerState | None = None,
        param_groups: Iterable[dict[str, Any]] | None = None,
        group: "dist.ProcessGroup | None" = None,
        compression: Compression | None = None,
        bucket_bytes: int = 64 << 20,
        overlap: int = 0,
        timeout: float | None = None,
        lighthouse: str | None = None,
        personal: Sequence[str] | None = None,
        **refused: Never,
    ) -> None:
        checks.refuse(refused)
        checks.check_model(model)
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm must be such as fewsync.LocalAdam(), not {algorithm!r}.")
        self._overlap = checked("overlap", overlap, Annotated[int, Range(0)])
        self._pace = Pace(self._overlap) if sync_every == "auto" else None
        self.sync_every = sync_every if self._pace else checked("sync_every", sync_every, Count)
        if not self._pace and self._overlap > self.sync_every:
            raise InputError(f"overlap must be at most sync_every, {sync_every}, not {overlap}.")
        timeout = checked("timeout", timeout, Positive | None)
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
            self._inner, self.defaults = inner, inner.defaults
        if self._overlap:
            check_can_overlap(self._algorithm)
        if patterns := checked_patterns(personal):
            checks.check_personal(
                inner=inner, param_groups=param_groups, overlap=overlap, lighthouse=lighthouse
            )
        self._algorithm, self._personal, _ = personalise(self._algorithm, model, patterns)

        parameters = [(tuple(p.shape), p.dtype, p.requires_grad) for p in model.parameters()]
        self._identity = {
            "algorithm": type(algorithm).__name__,
            "inner": inner and type(inner).__name__,
            "the shape of the model's parameters": zlib.crc32(str(parameters).encode()),
        } | ({"personal": list(patterns)} if patterns else {})
        # This covers buffers too, which training may resize. Only version 0.1 saved it.
        self._structure = {"the model's structure": structure_of(model)}
        shared = settings_of("algorithm", algorithm) | self._structure | self._identity
        shared |= {"personal": self._identity.get("personal")}
        shared |= {"compression": compression, "bucket_bytes": bucket_bytes}
        shared |= {"inner_state": inner_state, "parameter groups": len(self.param_groups)}
        shared |= {"overlap": self._overlap, "whether sync_every is auto": bool(self._pace)}
        uplink = Uplink(compression, algorithm.packings())
        summation = Summation(uplink, checked("bucket_bytes", bucket_bytes, Count))

        device = self._trainable[0].device
        ranks = launched_ranks(device, group) if lighthouse is None else Ranks(None, device)
        checks.check_algorithm(algorithm, ranks)
        self._lighthouse = None
        if lighthouse is not None:
            checks.check_elastic(algorithm, model, group)
            from fewsync.distributed.lighthouse import Lighthouse

            self._lighthouse = Lighthouse(lighthouse, timeout or 60.0, summation, shared)
        site = checks.site_of(model, ranks)
        if site is not None and self._pace:
            raise InputError(
                "A site's ranks must sync at the same step, so give sync_every a number."
            )
        self._site = None if site is None else Link.over(site, timeout)
        # NCCL orders its calls, so it cannot carry a sync beside the script's own collectives.
        self._link = Link.over(ranks, timeout, on_host=self._overlap > 0)
        if self._overlap and ranks.size > 1 and not self._link.on_gloo:
            raise InputError('overlap= needs gloo. Give the group backend="cpu:gloo,cuda:nccl".')
        self._exchange = self._lighthouse or partial(exchange, self._link, summation)
        self._link.check_agreement(shared)
        self._link.copy_from_first([*model.parameters(), *model.buffers()])

        # Until the first step, the model may still be moved, or have weights loaded.
        self._driver: Driver | None = None
        self._loaded: dict[str, Any] | None = None
        self._greeted = self._skipped = False

    @property
    def state(self) -> Any:
        """The inner optimizer's, if there is one."""
        return checkpoints.NeverEmpty(self._state if self._inner is None else self._inner.state)

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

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

    @property
    def steps(self) -> int:
        """How far the run has come. A site that joins late, or is slower, counts what it missed."""
        if self._loaded is None:
            return 0 if self._driver is None else self._driver.steps
        progress, flight = self._loaded["progress"], self._loaded.get("flight", {"ticks": 0})
        return int(progress["shared_steps"] + flight["ticks"] + progress["ticks"])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """The inner optimizer's, if there is one, which may have more to clear."""
        clear = super().zero_grad if self._inner is None else self._inner.zero_grad
        clear() if set_to_none is None else clear(set_to_none=set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a local step, and then synchronise if the round is over."""
        replaced = self._prepare()
        driver = self._current_driver()
        evaluated = None if closure is None else Closure(closure, driver.client.weights.y.device)
        stale = replaced and closure is None
        self._skipped = bool(getattr(self, "found_inf", False))
        if stale and self._lighthouse is None:
            logger.warning(
                "fewsync: rank %d skips its first step, whose gradient was taken at weights other "
                "than rank 0's.",
                self._link.rank,
            )
        if not (stale or self._skipped):
            driver.step(evaluated, getattr(self, "grad_scale", None))
        if self._lighthouse is not None:
            self._lighthouse.alive()
        driver.tick(self.sync_every)
        return evaluated and evaluated.loss

    def sync(self) -> None:
        """End the round now. Every rank must call this at the same point."""
        self._sync(finished=False)

    def finish(self) -> None:
        """Call after the last step. Every rank then holds the same model, `personal` apart.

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
            client = driver.client
            client.weights.pull()
            y, buffers = client.weights.y.clone(), cloned(shared_buffers(self._model))
            shared = {name: b for name, b in driver.server.buffers.items() if name in buffers}
            client.show(client.shared_weights(driver.server), shared)
        try:
            yield self._model
        finally:
            client.show(y, buffers)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. As with any optimizer, save the model's own state dict beside it."""
        with self._on_masters():
            saved = super().state_dict() if self._inner is None else self._inner.state_dict()
        training = self._loaded
        if training is None and self._driver is not None:
            training = self._driver.state_dict()
        return checkpoints.joined(saved, training, self._identity, self._link.rank)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Carry on from `state_dict`. The model's weights may be loaded before or after."""
        rest, own = checkpoints.parted(state_dict)
        checkpoints.check_saved(own, self._identity | self._structure, self._link.rank)
        rest = copy.deepcopy(rest)
        self._driver = None
        if self._inner is None:
            super().load_state_dict(rest)
            self._groups = self.__dict__.pop("param_groups")  # torch writes past the property
        else:
            # torch would round the state of a half-precision parameter, so it goes to the master.
            self._driver = self._new_driver() if own["training"] else None
            with self._on_masters():
                self._inner.load_state_dict(rest)
        self._loaded = copy.deepcopy(own["training"])
        if self._loaded is not None:  # Version 0.1 did not count them.
            progress = self._loaded["progress"]
            length = 0 if self._pace else self.sync_every
            progress.setdefault("shared_steps", (progress["round"] - 1) * length)

    def _is_new(self) -> bool:
        return self._driver is None and self._loaded is None

    @torch.no_grad()
    def _sync(self, finished: bool) -> bool:
        self._prepare()
        return self._current_driver().sync(finished)

    def _prepare(self) -> bool:
        """Meet the other ranks, if this is the first step. Returns whether the weights changed."""
        if self._greeted and not self._is_new():
            return False
        self._greeted = True
        if self._lighthouse is not None:  # Healing sends only what is trained.
            frozen = checksum(p for p in self._model.parameters() if not p.requires_grad)
            self._lighthouse.settings["a checksum of the frozen parameters"] = frozen
        # In the shape of any other status, since gloo aborts on a message of another size.
        number = 0 if self._is_new() else self._current_driver().server.steps + 1
        status = Status(number, settings=settings_of_groups(self.param_groups))
        gather_statuses(self._link, status._replace(times=Times() if self._pace else ()))
        return self._is_new() and self._start()

    def _start(self) -> bool:
        """Begin from rank 0's weights as they now stand, or from those of the run that is on."""
        own = cloned(shared_buffers(self._model))
        # A first batch may have made or resized a buffer on only some ranks.
        first, *others = self._link.gather(shapes_of(own))
        common = {n: own[n].clone() for n in first if all(o.get(n) == first[n] for o in others)}
        replaced = self._link.copy_from_first(list(self._model.parameters()))
        self._link.copy_from_first(list(common.values()))
        self._driver = self._new_driver()
        self._driver.start({n: b for n, b in common.items() if n not in self._personal})
        if self._lighthouse is not None:
            x = self._driver.server.x
            self._driver.sync(finished=False)
            replaced = not torch.equal(x, self._driver.server.x)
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
        client = LocalClient(algorithm, self._model, weights, inner, self._site, self._personal)
        return Driver(client, lambda: self.param_groups, self._exchange, self._overlap, self._pace)

    def _on_masters(self) -> AbstractContextManager[None]:
        inner = self._driver and self._driver.client.inner
        return inner.on_masters() if inner else nullcontext()
