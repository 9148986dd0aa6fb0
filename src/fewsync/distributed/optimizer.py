"""`LocalOptimizer`: an algorithm behind the interface of a torch optimizer."""

import copy
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
from fewsync.core.layout import describe_tensors, structure_of, trainable_parameters
from fewsync.core.ranks import launched_group
from fewsync.core.settings import Count, Positive, Range, checked, settings_of
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.core.transport import Transport
from fewsync.distributed import checkpoints, checks
from fewsync.distributed.all_reduce import AllReduce
from fewsync.distributed.auto_sync import AutoSync, Times
from fewsync.distributed.client import LocalClient
from fewsync.distributed.closure import Closure
from fewsync.distributed.driver import Driver, SyncStats
from fewsync.distributed.inner import InnerOptimizer, InnerState
from fewsync.distributed.overlap import check_can_overlap
from fewsync.distributed.param_groups import rates_and_decays
from fewsync.distributed.schedule import Schedule
from fewsync.distributed.sync import (
    SyncHeader,
    SyncRequest,
    SyncResult,
    gather_headers,
    shapes_of,
    synchronise,
)
from fewsync.rounds.compress import Compression, Uplink
from fewsync.rounds.personal import checked_patterns, personalise
from fewsync.rounds.weights import FlatWeights

logger = logging.getLogger("fewsync")


class LocalOptimizer(Optimizer):
    """A torch optimizer that takes local steps, and syncs with the other ranks now and then.

    It takes the place of DistributedDataParallel. Every rank makes one, and calls `finish` after
    its last step. It uses your process group, or makes one under `torchrun`. A process that
    was started alone is a run of one worker. Each rank steps the server's rule on the same mean,
    so none is a server. The numbers are those of `simulate` with a client for each rank and
    ``weighting="uniform"``.

    A round ends after `sync_every` calls of `step`, however many batches each accumulates. Ranks
    count equally, except one that took no step or whose update is not finite. A server step that
    is not finite is not taken: all ranks go back to the last finite model, and int8's rounding
    errors are forgotten, whereas `simulate` keeps the earlier ones.

    Schedulers, autocast, `GradScaler`, sparse gradients, tied weights, hooks, pruning,
    parametrisations and TorchScript work as usual, and so does clamping, loading or assigning to
    ``weight.data``. Half-precision weights get a float32 master copy. Buffers take the ranks' mean,
    and training may make, resize or remove them, to the same size on every rank.

    With `overlap` = τ, a rank that sent its model y₀ trains on, and τ steps later takes in the
    server's new model x, and the mean of any averaged moment s whose decay is β:

        y = x + (y − y₀)
        s = s + β^τ · (mean − s₀)

    A buffer likewise keeps its change. The rank waits there if the sync is late, so the result
    never depends on timing.

    With a `lighthouse`, a new site waits at its first step for the next sync. It gets the trained
    weights, the buffers and the server's state, and its torch schedulers move to the run's step.
    Its settings and frozen weights must be the run's, and what a worker keeps to itself starts
    afresh. A sync that is silent for half of `timeout` is tried again. If it failed for only some
    sites, those lose that round. A site that takes no step for all of `timeout` is left out, and
    drops its round when it is back. If the others have gone by then, it waits for half of
    `timeout` and raises a `SyncError`. A slow site is awaited for the lighthouse's
    ``--join_timeout_ms``, 60 s by default. Sites wait up to 30 minutes for a lighthouse to come
    back. Compression, SparseLoCo and `overlap` all work with a lighthouse.

    Args:
        model: The model, whole on each rank. All take rank 0's weights now, and again at the
            first step, so weights loaded in between count. Freeze parameters first: `step` raises
            an error if one is frozen, unfrozen or replaced later. At the first
            step, float32 and float64 parameters move into one flat vector, so a view of one that
            is kept outside the model must be taken after that step.
        algorithm: The same object that `simulate` takes. Its own rule takes a missing gradient as
            zero, so weight decay and momentum still act, whereas `inner` skips that parameter.
        sync_every: Calls of `step` between syncs. With "auto", as few as keep waiting to a tenth
            of the time, and fewer on a slower rank.
        inner: A torch optimizer that takes the local steps, in place of the algorithm's `step`
            and its weight decay. All other hooks act, `prepare` and `clip` on each gradient. An
            algorithm is refused if it was given a worker's setting such as `lr`, if it overrides
            `step`, or `worker_rule` without listing `worker_settings`, or if it clips while
            `inner` makes its own gradients, as Opacus's optimizer does.
        inner_state: "average" or "keep": whether a sync averages the state of `inner`. By default
            it does if the algorithm averages its own, as Local Adam does.
        param_groups: Groups with their own `lr` and `weight_decay`. With `inner`, give them there.
        group: The ranks to synchronise with. By default, all.
        compression: "bf16", or "int8" with error feedback. Sums are not compressed, so int8 moves
            a quarter of the bytes on two ranks, half on four, and five eighths on more.
        bucket_bytes: The most that is sent to a rank at once.
        overlap: Steps for which a sync runs while training goes on, at most `sync_every`. It
            needs a group with gloo, and your own collectives may run beside it. SCAFFOLD, FedDyn,
            FedCM, FAFED and the minibatch baselines need the server's answer to begin a round,
            and are refused. So is a subclass that overrides `start`, `begin` or `broadcast`,
            unless it sets ``can_overlap = True``.
        timeout: Seconds of silence from a rank, after which a sync fails. A transfer that is
            moving may take longer, except by NCCL, where each bucket must fit in it. It must cover
            the longest that one rank is busy alone, as in an evaluation. By default it is the
            process group's, or 60 with a lighthouse.
        lighthouse: The "host:port" of a torchft lighthouse. Each process is then a site that may
            join late, die or come back, and no process group is used. SCAFFOLD, FedDyn and DES-LOC
            count on a fixed set of workers, and are refused. Unless the lighthouse is on loopback,
            every site needs the same secret in the environment variable ``FEWSYNC_SECRET``. The
            secret keeps strangers out, but it does not encrypt the link.
        personal: Shell patterns on the state dict's names, as for `simulate`. Each rank trains and
            keeps its own copy of those parameters and buffers, and never sends it.
        **refused: Options that need a server, such as `privacy`. Each raises an error that says so.

    Raises:
        InputError: If the ranks differ in their models or settings, if the model is sharded, or
            if `srun` or `mpirun` started several processes and they have no process group.

    Examples:
        >>> import torch, fewsync
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = fewsync.LocalOptimizer(model, fewsync.LocalAdam(lr=1e-3), sync_every=32)
        >>> for batch in torch.randn(100, 8, 4):
        ...     optimizer.zero_grad()
        ...     model(batch).square().mean().backward()
        ...     optimizer.step()
        >>> optimizer.finish()
        >>> optimizer.steps, optimizer.stats.syncs
        (100, 4)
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
        self._auto = AutoSync(self._overlap) if sync_every == "auto" else None
        self.sync_every = sync_every if self._auto else checked("sync_every", sync_every, Count)
        if not self._auto and self._overlap > self.sync_every:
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
        # What a checkpoint must match.
        self._parameters = tuple(describe_tensors(model).items())[: len(parameters)]
        self._identity = {
            "algorithm": type(algorithm).__name__,
            "inner": inner and type(inner).__name__,
            "the shape of the model's parameters": zlib.crc32(str(parameters).encode()),
        } | ({"personal": list(patterns)} if patterns else {})
        # This covers buffers too, which training may resize, so only version 0.1 saved it.
        self._structure = {"the model's structure": structure_of(model)}
        # What the ranks must agree on.
        settings = {
            **settings_of("algorithm", algorithm),
            **self._structure,
            **self._identity,
            "personal": self._identity.get("personal"),
            "compression": compression,
            "bucket_bytes": bucket_bytes,
            "inner_state": inner_state,
            "parameter groups": len(self.param_groups),
            "overlap": self._overlap,
            "whether sync_every is auto": bool(self._auto),
        }
        uplink = Uplink(compression, algorithm.packings())
        all_reduce = AllReduce(uplink, checked("bucket_bytes", bucket_bytes, Count))

        device = self._trainable[0].device
        ranks = launched_group(device, group) if lighthouse is None else None
        checks.check_algorithm(algorithm, 1 if ranks is None else ranks.size())
        self._lighthouse = None
        if lighthouse is not None:
            checks.check_lighthouse(algorithm, model, group)
            from fewsync.distributed.lighthouse import Lighthouse

            self._lighthouse = Lighthouse(
                lighthouse, timeout or 60.0, all_reduce, settings, describe_tensors(model)
            )
        site = checks.site_of(model, ranks)
        if site is not None and self._auto:
            raise InputError(
                "A site's ranks must sync at the same step, so give sync_every a number."
            )
        self._site = None if site is None else Transport.over(site, timeout, device)
        self._transport = Transport.over(ranks, timeout, device)
        if self._overlap and not self._transport.has_gloo:
            raise InputError('overlap= needs gloo. Give the group backend="cpu:gloo,cuda:nccl".')
        self._synchronise: Callable[[SyncRequest], SyncResult] = (
            self._lighthouse.synchronise
            if self._lighthouse
            else partial(synchronise, self._transport, all_reduce)
        )
        self._transport.check_agreement(settings, model=model)
        self._transport.copy_from_first([*model.parameters(), *model.buffers()])

        # Until the first step, the model may still be moved, or have weights loaded.
        self._driver: Driver | None = None
        self._loaded: dict[str, Any] | None = None
        self._weight_hooks = ExitStack()
        self._has_met_ranks = self._skipped = False
        self._bypass = checks.Bypass(self._inner)

    @property
    def state(self) -> Any:
        """The state of `inner`, if there is one. An algorithm's own is only in `state_dict`."""
        return checkpoints.NeverEmpty(self._state if self._inner is None else self._inner.state)

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups. They are those of `inner`, if any, so a scheduler takes either."""
        return self._groups if self._inner is None else self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters that were trainable when this optimizer was made."""
        super().add_param_group(param_group)
        try:
            checks.check_group(self.param_groups[-1], set(self._trainable), self._inner is None)
        except InputError:
            self.param_groups.pop()
            raise

    @property
    def stats(self) -> SyncStats:
        """This rank's totals since training began, which a checkpoint keeps.

        `syncs` counts the syncs. `bytes_sent` is the size of this rank's uploads after
        compression, as `simulate` counts them. `seconds_waiting` is the time for which syncs held
        up training: the wait for slower ranks, the transfer and the server's step.
        """
        if self._loaded is not None:
            return SyncStats(**self._loaded["stats"])
        return SyncStats() if self._driver is None else self._driver.stats

    @property
    def steps(self) -> int:
        """The run's steps so far, including those that a slower rank or a late site missed.

        Loop on ``while optimizer.steps < total``, and all ranks end together.
        """
        if self._loaded is None:
            return 0 if self._driver is None else self._driver.steps
        progress, pending = self._loaded["progress"], self._loaded.get("flight", {"ticks": 0})
        return int(progress["shared_steps"] + pending["ticks"] + progress["ticks"])

    @property
    def _synced_steps(self) -> int:
        """The run's steps that the model of `shared_model` has."""
        if self._loaded is not None:
            return int(self._loaded["progress"]["shared_steps"])
        return 0 if self._driver is None else self._driver.global_state.steps

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clear the gradients, through `inner` if there is one, which may have more to clear.

        Args:
            set_to_none: As for any optimizer. By default, that optimizer's own default.
        """
        clear = super().zero_grad if self._inner is None else self._inner.zero_grad
        clear() if set_to_none is None else clear(set_to_none=set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a local step, and then synchronise if the round is over.

        A step that a `GradScaler` skips still counts towards the round, so ranks stay aligned. A
        rank whose weights give way to rank 0's at the first step skips that step, with a warning,
        since its gradient was taken elsewhere.

        Args:
            closure: Computes the loss and calls `backward`. An algorithm that takes a second
                gradient, or one at other weights, needs it, as FAFED does.

        Returns:
            The closure's loss, or None.

        Raises:
            InputError: If the model's trainable parameters have changed.
            SyncError: If the sync fails. The model is then that of the last sync.
        """
        checks.check_same_trainable(self._model, self._named)
        self._bypass.stop_counting()
        was_new, replaced = self._is_new(), self._meet_ranks()
        driver = self._current_driver()
        if was_new and driver.steps and closure is None:
            # This site has joined a run, so this call stands for the step that the others are on.
            self._skipped = False
            if driver.schedule is not None:
                driver.schedule.catch_up(driver.steps - 1)
            return None
        if driver.schedule is not None:
            driver.schedule.begin_step(driver.steps)
        evaluated = None if closure is None else Closure(closure, driver.client.weights.y.device)
        stale = replaced and closure is None
        self._skipped = bool(getattr(self, "found_inf", False))
        if stale and self._lighthouse is None:
            logger.warning(
                "fewsync: rank %d skips its first step, whose gradient was taken at weights other "
                "than rank 0's.",
                self._transport.rank,
            )
        if not (stale or self._skipped):
            driver.step(evaluated, getattr(self, "grad_scale", None))
        if self._lighthouse is not None:
            self._lighthouse.note_step()
        driver.count_step(self.sync_every)
        if driver.schedule is not None:  # The script has yet to call its scheduler for this step.
            driver.schedule.catch_up(driver.steps - 1)
        return evaluated and evaluated.loss

    def sync(self) -> None:
        """End the round now, and wait for its result. Every rank must call this at the same point.

        Examples:
            >>> import torch, fewsync
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=32)
            >>> model(torch.ones(4)).backward()
            >>> optimizer.step()
            >>> optimizer.sync()
            >>> optimizer.stats.syncs
            1
        """
        self._sync(finished=False)

    def finish(self) -> None:
        """End training with a sync, so that every rank holds the same model, `personal` apart.

        Ranks may take different numbers of steps: one that is done waits here, taking part in the
        others' syncs without counting in them.

        To go back to earlier weights, such as the best ones, load them after this call. Loaded in
        mid-round, they count as that round's update, on which the server takes its step.

        Raises:
            InputError: If the script has called `step` on `inner`, and never on this optimizer.
        """
        while not self._sync(finished=True):
            pass

    @contextmanager
    def shared_model(self) -> Iterator[nn.Module]:
        """Within this, the model has the weights of the last sync, which all ranks share.

        It is for evaluating or saving in mid-round. Nothing is sent, so one rank alone may use it.
        Under `overlap`, it shows the last sync whose result has been applied.

        Yields:
            The model itself. This rank's own weights and buffers come back afterwards.

        Examples:
            >>> import torch, fewsync
            >>> model = torch.nn.Linear(1, 1, bias=False)
            >>> _ = torch.nn.init.zeros_(model.weight)
            >>> optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=32)
            >>> model(torch.ones(1)).backward()
            >>> optimizer.step()
            >>> with optimizer.shared_model():
            ...     model.weight.item()
            0.0
            >>> model.weight.item()
            -1.0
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
            client.set_model(client.shared_weights(driver.server), shared)
        try:
            yield self._model
        finally:
            client.set_model(y, buffers)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. As with any optimizer, save the model's own state dict beside it.

        Save both on each rank, at the same step, and resuming is exact, in mid-round too. Under
        `overlap`, this waits for a sync that is running, and saves its sums. Just after a blocking
        sync, rank 0's state will do for all, at the cost of what ranks keep to themselves: kept
        optimizer state, and what compression has left unsent.

        `torch.distributed.checkpoint` may save all ranks under one key. It then keeps only one
        rank's model, so in mid-round this state also holds the rank's own weights and buffers.

        Examples:
            >>> import torch, fewsync
            >>> model = torch.nn.Linear(4, 1)
            >>> first = fewsync.LocalOptimizer(model, fewsync.LocalAdam(), sync_every=32)
            >>> model(torch.ones(4)).backward()
            >>> first.step()
            >>> resumed = fewsync.LocalOptimizer(model, fewsync.LocalAdam(), sync_every=32)
            >>> resumed.load_state_dict(first.state_dict())
            >>> resumed.steps
            1
        """
        with self._on_masters():
            saved = super().state_dict() if self._inner is None else self._inner.state_dict()
        training = self._loaded
        if training is None and self._driver is not None:
            training = self._driver.state_dict()
        # Weights that were only just loaded may be this rank's own, too.
        shares_model = self._loaded is None and (not self._driver or self._driver.is_at_server())
        weights = {} if shares_model else checkpoints.local_weights(self._model)
        return checkpoints.add_own_part(
            saved, self._description() | {"training": training}, weights
        )

    def _description(self) -> dict[str, Any]:
        """Return what a checkpoint says about the optimizer that saved it."""
        return {
            "identity": self._identity,
            "parameters": self._parameters,
            "rank": self._transport.rank,
            "ranks": self._transport.size,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Carry on from a saved state. The model's weights may be loaded before or after.

        Args:
            state_dict: What `state_dict` returned, or `torch.distributed.checkpoint` made of it.

        Raises:
            InputError: If it is for another algorithm or model, or is another rank's from
                mid-round.
        """
        rest, own, weights = checkpoints.split_own_part(state_dict)
        identity = self._identity | self._structure
        checkpoints.check_saved(own, self._description() | {"identity": identity})
        self._weight_hooks.close()
        if weights:
            for hook in checkpoints.keep_weights(self._model, cloned(weights)):
                self._weight_hooks.enter_context(hook)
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
            length = 0 if self._auto else self.sync_every
            progress.setdefault("shared_steps", (progress["round"] - 1) * length)

    def _is_new(self) -> bool:
        return self._driver is None and self._loaded is None

    @torch.no_grad()
    def _sync(self, finished: bool) -> bool:
        self._bypass.check()
        self._meet_ranks()
        return self._current_driver().sync(finished)

    def _meet_ranks(self) -> bool:
        """At the first step, check that all ranks are in one round, and start a new run alike.

        Returns whether this rank's weights changed.
        """
        if self._has_met_ranks and not self._is_new():
            return False
        # NCCL orders its calls, so it cannot carry a sync beside the script's own collectives.
        if not (self._has_met_ranks or self._overlap):
            self._transport.prefer_nccl(self._trainable[0].device)
        self._has_met_ranks = True
        if self._lighthouse is not None:  # Healing sends only what is trained.
            frozen = checksum(p for p in self._model.parameters() if not p.requires_grad)
            self._lighthouse.settings["a checksum of the frozen parameters"] = frozen
        # In the shape of any other header, since gloo aborts on a message of another size.
        number = 0 if self._is_new() else self._current_driver().server.steps + 1
        header = SyncHeader(number, rates_and_decays=rates_and_decays(self.param_groups))
        gather_headers(self._transport, header._replace(times=Times() if self._auto else ()))
        return self._is_new() and self._start()

    def _start(self) -> bool:
        """Begin from rank 0's weights as they now stand, or from those of the run that is on."""
        own = cloned(shared_buffers(self._model))
        # A first batch may have made or resized a buffer on only some ranks.
        first, *others = self._transport.gather(shapes_of(own))
        common = {n: own[n].clone() for n in first if all(o.get(n) == first[n] for o in others)}
        replaced = self._transport.copy_from_first(list(self._model.parameters()))
        self._transport.copy_from_first(list(common.values()))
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
        """A loaded state goes into the driver only now, once the model's has been loaded too."""
        self._driver = self._driver or self._new_driver()
        if self._loaded is not None:
            self._weight_hooks.close()
            self._driver.load_state_dict(self._loaded)
            self._loaded = None
        return self._driver

    def _new_driver(self) -> Driver:
        algorithm, inner = self._algorithm, None
        # Sharing slices a storage by its address, which on Apple's GPUs is an opaque handle.
        share = self._trainable[0].device.type in ("cpu", "cuda")
        weights = FlatWeights(self._named, share, self._model)
        if self._inner is not None:
            assert isinstance(algorithm, LocalSteps)
            inner = InnerOptimizer(algorithm, weights, self._inner, self._inner_state)
        client = LocalClient(algorithm, self._model, weights, inner, self._site, self._personal)
        groups = partial(getattr, self, "param_groups")
        schedule = Schedule(groups) if self._lighthouse or self._auto else None
        return Driver(client, groups, self._synchronise, self._overlap, self._auto, schedule)

    def _on_masters(self) -> AbstractContextManager[None]:
        inner = self._driver and self._driver.client.inner
        return inner.on_masters() if inner else nullcontext()
