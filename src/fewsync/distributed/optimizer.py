"""`LocalOptimizer`: an algorithm behind the interface of a torch optimizer."""

import copy
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, Never
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fewsync.algorithms.interface import Algorithm, takes_uploads
from fewsync.algorithms.local_steps import LocalSteps, for_inner_optimizer
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import describe_tensors, structure_of, trainable_parameters
from fewsync.core.ranks import launched_group
from fewsync.core.settings import Compression, Count, Positive, Range, checked, settings_of
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.distributed import checkpoints, checks, fsdp, resharding
from fewsync.distributed.all_reduce import AllReduce
from fewsync.distributed.auto_sync import AutoSync, Times
from fewsync.distributed.client import LocalClient
from fewsync.distributed.driver import Driver, SyncStats, rates_and_decays
from fewsync.distributed.facts import RankFacts
from fewsync.distributed.inner import InnerOptimizer, InnerState
from fewsync.distributed.overlap import check_can_overlap
from fewsync.distributed.schedule import Schedule, is_scheduler_of
from fewsync.distributed.sync import (
    SyncHeader,
    SyncRequest,
    SyncResult,
    gather_headers,
    shapes_of,
    synchronise,
)
from fewsync.distributed.topology import connect
from fewsync.migration import optimizer as migration
from fewsync.rounds.compress import Uplink
from fewsync.rounds.gradient import Closure
from fewsync.rounds.personal import checked_patterns, personalise
from fewsync.rounds.weights import FlatWeights

logger = logging.getLogger("fewsync")


class LocalOptimizer(Optimizer):
    """A torch optimizer that takes local steps, and syncs with the other ranks every few steps.

    Use it instead of DistributedDataParallel. Every rank makes one, and calls `finish` after its
    last step. The optimizer uses your process group, or makes one under `torchrun`. A process that
    was started alone trains as a single worker. There is no separate server: every rank applies the
    server's step to the same mean update. The results equal those of `simulate` with one client for
    each rank. Without `examples`, they equal those with ``weighting="uniform"``.

    A *site* is the set of ranks that share one model through DistributedDataParallel or
    `fully_shard`, and without those it is a single rank. A site acts as one worker, and what is
    said of a rank below holds for a site. Each of its ranks sends its share of the site's upload.
    A sharded model gives the same result as a whole one, under any algorithm.

    A round ends after `sync_every` calls of `step`, however many batches each step accumulates. A
    rank is left out of the mean if it took no step, or if its update is not finite. If the server's
    step is not finite, all ranks go back to the last finite model. They then also discard the
    rounding errors that int8 compression carries between rounds, whereas `simulate` keeps those of
    earlier rounds.

    Schedulers, autocast, `GradScaler`, sparse gradients, tied weights, hooks, pruning,
    parametrisations and TorchScript work as usual, and so does clamping, loading or assigning to
    ``weight.data``. Half-precision weights get a float32 master copy. Buffers are averaged over the
    ranks. Training may create, resize or remove a buffer, provided that it ends with the same size
    on every rank.

    With `overlap` = τ, a rank sends its model y₀ and keeps training. After τ more steps, it moves
    its model y onto the server's new model x. It also corrects each averaged moment s, which has
    the decay β and was s₀ when it was sent:

        y = x + (y − y₀)
        s = s + β^τ · (mean − s₀)

    A buffer likewise keeps the change that it made during those τ steps. If the sync has not
    finished by then, the rank waits for it, so the result never depends on timing.

    With a `lighthouse`, each site may join or leave. A new site waits at its first step for the
    next sync. It then receives the trained weights, the buffers and the server's state, and any
    scheduler given to `add_scheduler` advances to the run's step. Its settings, its frozen weights
    and the way its ranks hold the model must match the run's. Any state that a worker keeps to
    itself starts afresh. If one of a site's ranks dies, the whole site drops out. Compression,
    SparseLoCo and `overlap` all work with a lighthouse.

    A sync among sites is tried again if it is silent for half of `timeout`. If a sync fails for
    only some sites, those sites lose that round's work. A site that takes no step for all of
    `timeout` is left out, and drops its round when it comes back. If the other sites have gone by
    then, it waits for half of `timeout` and raises a `SyncError`. The sites wait for a slow site
    for the lighthouse's ``--join_timeout_ms``, which is 60 s by default. They wait up to 30 minutes
    for a lighthouse to come back.

    Args:
        model: This is the model, which may be wrapped in DistributedDataParallel or sharded by
            `fully_shard` within each site. All sites copy the first site's weights now and again at
            the first step, so you may load weights in between. Freeze parameters before you make
            the optimizer, since `step` raises an error if one is frozen, unfrozen or replaced
            later. At the first step, unsharded float32 and float64 parameters move into one flat
            vector. If you keep a view of a parameter outside the model, take the view after that
            step.
        algorithm: The ranks run this algorithm, which is the same object that `simulate` takes. The
            algorithm's own rule treats a missing gradient as zero, so weight decay and momentum
            still act on that parameter, whereas `inner` skips it.
        sync_every: The ranks sync after this many calls of `step`. With "auto", rounds are as short
            as they can be while syncs take at most a tenth of the time, and a slower rank takes
            fewer steps, so give any scheduler to `add_scheduler`.
        examples: This is the number of this rank's training examples, which is its weight in the
            mean. A site of several ranks has the sum of their numbers. Give it on every rank or on
            none. By default, all count equally.
        inner: This torch optimizer takes the local steps, replacing the algorithm's `step` and its
            weight decay. All the other hooks still run, including `prepare` and `clip` on each
            gradient. An algorithm is refused if you passed it a worker's setting such as `lr`, if
            it overrides `step`, or if it overrides `worker_rule` without listing `worker_settings`.
            It is also refused if it clips while `inner` makes its own gradients, as Opacus's
            optimizer does.
        inner_state: With "average", each sync averages the state of `inner`. With "keep", each rank
            keeps its own. By default the state is averaged if the algorithm averages its own worker
            state, as Local Adam does.
        param_groups: These groups of parameters each have their own `lr` and `weight_decay`. If you
            use `inner`, give the groups to `inner` instead.
        group: The ranks of this process group sync with one another. By default all ranks do. If
            sites have several ranks, it may hold just this rank's peers, one from each site.
        compression: Uploads can be compressed to "bf16", or to "int8" with error feedback. Sums are
            not compressed, so int8 sends a quarter of the uncompressed bytes on two ranks, half on
            four, and five eighths on more.
        bucket_bytes: At most this many bytes are sent to a rank at once.
        overlap: A sync runs in the background for this many steps, which must be at most
            `sync_every`. The sync goes by gloo, and your own collectives may run at the same time.
            SCAFFOLD, FedDyn, FedCM, FAFED, q-FedAvg and the minibatch baselines are refused,
            because they need the server's answer to begin a round. A subclass that overrides
            `start`, `begin` or `broadcast` is refused too, unless it sets ``can_overlap = True``.
        timeout: A sync fails after a rank has been silent for this many seconds. A transfer that is
            making progress may take longer, except with NCCL, where each bucket must arrive within
            the timeout. Allow for the longest time that one rank is busy alone, as in an
            evaluation. The default is the process group's timeout, or 60 with a lighthouse.
        lighthouse: This is the "host:port" of a torchft lighthouse, the service that tracks which
            sites are alive. Each site is then launched by itself, and may join late, die or come
            back. SCAFFOLD, FedDyn, FedVARP and DES-LOC need a fixed set of workers, and are
            refused. Unless the lighthouse is on loopback, every site needs the same secret in the
            environment variable ``FEWSYNC_SECRET``. Only sites with the secret can join, but the
            traffic is not encrypted.
        site: This is the site's name in `stats` and in the log. The default is "rank 0" or "site 0"
            and so on, or the site's address under a `lighthouse`.
        personal: These shell patterns select names in the state dict, as for `simulate`. Each rank
            trains and keeps its own copy of the matching parameters and buffers, and never sends
            them.
        facts: This dict supplies what the algorithm `asks_for`, since the optimizer sees no data.
            "examples" is needed only without `examples`. "full_loss" is a function without
            arguments that returns the model's mean loss on all of this rank's training data. It is
            called as each round starts, in eval mode and without gradients. The "client" is the
            rank, and needs to be given only with a `lighthouse`.
        **refused: Options that need a separate server, such as `privacy`, raise an error that
            explains why.

    Raises:
        InputError: If the ranks differ in their models or settings, if the sites or `group` do not
            fit one another, or if `srun` or `mpirun` started several processes and they have no
            process group.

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
        examples: int | None = None,
        inner: Optimizer | None = None,
        inner_state: InnerState | None = None,
        param_groups: Iterable[dict[str, Any]] | None = None,
        group: "dist.ProcessGroup | None" = None,
        compression: Compression | None = None,
        bucket_bytes: int = 64 << 20,
        overlap: int = 0,
        timeout: float | None = None,
        lighthouse: str | None = None,
        site: str | None = None,
        personal: Sequence[str] | None = None,
        facts: Mapping[str, Any] | None = None,
        **refused: Never,
    ) -> None:
        checks.refuse(refused)
        checks.check_model(model)
        fsdp.reshard(model)
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"algorithm must be such as fewsync.LocalAdam(), not {algorithm!r}.")
        self._overlap = checked("overlap", overlap, Annotated[int, Range(0)])
        self._auto = AutoSync(self._overlap) if sync_every == "auto" else None
        self.sync_every = sync_every if self._auto else checked("sync_every", sync_every, Count)
        if not self._auto and self._overlap > self.sync_every:
            raise InputError(f"overlap must be at most sync_every, {sync_every}, not {overlap}.")
        timeout = checked("timeout", timeout, Positive | None)
        examples = checked("examples", examples, Count | None)
        site = checked("site", site, str | None)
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
        if patterns := checked_patterns(personal):
            checks.check_personal(
                inner=inner, param_groups=param_groups, overlap=overlap, lighthouse=lighthouse
            )
        self._algorithm, self._layout, self._personal, _ = personalise(
            self._algorithm, model, patterns
        )
        if self._overlap:
            check_can_overlap(self._algorithm, self._layout)

        parameters = [(tuple(p.shape), p.dtype, p.requires_grad) for p in model.parameters()]
        # What a checkpoint must match.
        self._parameters = tuple(describe_tensors(model).items())[: len(parameters)]
        self._identity = {
            "algorithm": type(algorithm).__name__,
            "inner": inner and type(inner).__name__,
            "the shape of the model's parameters": zlib.crc32(str(parameters).encode()),
        } | ({"personal": list(patterns)} if patterns else {})
        # What the ranks must agree on.
        settings = {
            **settings_of("algorithm", algorithm),
            "the model's structure": structure_of(model),
            **self._identity,
            "personal": self._identity.get("personal"),
            "compression": compression,
            "bucket_bytes": bucket_bytes,
            "inner_state": inner_state,
            "parameter groups": len(self.param_groups),
            "overlap": self._overlap,
            "whether sync_every is auto": bool(self._auto),
            "whether examples= is given": examples is not None,
        }
        uplink = Uplink(compression, self._algorithm.packings(), takes_uploads(algorithm))
        all_reduce = AllReduce(uplink, checked("bucket_bytes", bucket_bytes, Count))

        device = self._trainable[0].device
        ranks = launched_group(device, group) if lighthouse is None else None
        if lighthouse is not None:
            checks.check_lighthouse(algorithm, group)
        self._topology = topology = connect(model, ranks, site, timeout, device)
        self._site, self._site.algorithm = topology.site, type(algorithm).__name__
        checks.check_algorithm(algorithm, topology.peers.size)
        settings["the way that a site's ranks hold the model"] = self._site.layout
        topology.check_agreement(settings, model)
        if self._overlap or lighthouse is not None:
            self._site.sync_transport = self._site.transport.for_background()
            topology.peers = topology.peers.for_background()
        client = topology.peers.rank if lighthouse is None else None
        self._facts = RankFacts(algorithm, facts, examples, client, self._site.transport)
        self._lighthouse = None
        self._synchronise: Callable[[SyncRequest], SyncResult]
        if lighthouse is None:
            self._synchronise = partial(synchronise, self._site, topology.peers, all_reduce)
        else:
            from fewsync.distributed.elastic import ElasticSync

            tensors = describe_tensors(model)
            self._lighthouse = ElasticSync(
                lighthouse, site, timeout or 60.0, topology, all_reduce, settings, tensors
            )
            self._synchronise = self._lighthouse.synchronise
        self._site.copy_from_first(topology.peers, [*model.parameters(), *model.buffers()])

        # Until the first step, the model may still be moved, or have weights loaded.
        self._driver: Driver | None = None
        self._loaded: dict[str, Any] | None = None
        self._weight_hooks = ExitStack()
        self._token = object()  # It tells this optimizer's state dict from another's.
        self._has_met_ranks = self._skipped = False
        self._bypass = checks.Bypass(self._inner)
        # An ordered set. It is weak because a scheduler refers back to its optimizer.
        self._schedulers = WeakKeyDictionary[LRScheduler, None]()

    @property
    def state(self) -> Any:
        """The state of `inner`, if there is one. The algorithm's state is only in `state_dict`."""
        return checkpoints.NeverEmpty(self._state if self._inner is None else self._inner.state)

    @state.setter
    def state(self, state: Any) -> None:
        self._state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups. They are shared with `inner`, so a scheduler may wrap either."""
        return self._groups if self._inner is None else self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of parameters that were trainable when this optimizer was made."""
        super().add_param_group(param_group)
        try:
            checks.check_group(self.param_groups[-1], set(self._trainable), self._inner is None)
        except InputError:
            self.param_groups.pop()
            raise

    def add_scheduler(self, scheduler: LRScheduler) -> None:
        """Keeps a torch learning-rate scheduler at the run's step, even if this rank misses steps.

        A scheduler counts its own calls. It therefore falls behind on a site that joins late under
        a `lighthouse`, and on a slower rank under ``sync_every="auto"``. After this call, the
        optimizer makes up the missed steps. You still call ``scheduler.step()`` as usual. Every
        rank must add the same schedulers in the same order. `fewsync.huggingface` adds the
        scheduler of a `Trainer`, and any scheduler that an `Accelerator` prepares. As with any
        optimizer, a checkpoint must hold the scheduler's own state dict too.

        Args:
            scheduler: This scheduler was made for this optimizer, or for its `inner` optimizer.

        Raises:
            InputError: If `scheduler` is not a torch scheduler of this optimizer.

        Examples:
            >>> import torch, fewsync
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every="auto")
            >>> scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
            >>> optimizer.add_scheduler(scheduler)
        """
        if not is_scheduler_of(self, scheduler):
            raise InputError(
                "add_scheduler takes a torch LRScheduler that was made for this optimizer, or for "
                f"its inner optimizer. This {type(scheduler).__name__} is not one."
            )
        self._schedulers[scheduler] = None

    @property
    def stats(self) -> SyncStats:
        """This rank's totals since training began, including those restored from a checkpoint.

        `syncs` counts the syncs. `bytes_sent` is the size of this rank's uploads after
        compression, as `simulate` counts them. `seconds_waiting` is the time for which syncs held
        up training: the wait for slower ranks, the transfer and the server's step. `sites` names
        the sites whose updates were in the latest sync.
        """
        if self._loaded is not None:
            return SyncStats(**self._loaded["stats"])
        return SyncStats() if self._driver is None else self._driver.stats

    @property
    def steps(self) -> int:
        """The number of steps in the run so far, including any that this rank or site missed.

        A slower rank or a late site takes fewer steps itself. If you loop on
        ``while optimizer.steps < total``, all ranks still end together.
        """
        if self._loaded is None:
            return 0 if self._driver is None else self._driver.steps
        progress, pending = self._loaded["progress"], self._loaded.get("flight", {"ticks": 0})
        return int(progress["shared_steps"] + pending["ticks"] + progress["ticks"])

    @property
    def _synced_steps(self) -> int:
        """The value of `steps` at the sync whose model `shared_model` shows."""
        if self._loaded is not None:
            return int(self._loaded["progress"]["shared_steps"])
        return 0 if self._driver is None else self._driver.global_state.steps

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clears the gradients. If there is an `inner` optimizer, its `zero_grad` does the work.

        Args:
            set_to_none: If true, gradients are set to None instead of zero. The default is that of
                `inner`, or else torch's.
        """
        clear = super().zero_grad if self._inner is None else self._inner.zero_grad
        clear() if set_to_none is None else clear(set_to_none=set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a local step, and then syncs if the round is over.

        A step that a `GradScaler` skips still counts towards the round, so ranks stay aligned. If
        the first call replaces this rank's weights with different ones from rank 0, the rank skips
        that step with a warning, since its gradient belongs to the old weights.

        Args:
            closure: This function computes the loss and calls `backward`. It is required if the
                algorithm takes a second gradient, or a gradient at other weights, as FAFED does.
                If the algorithm reads `gradient.loss`, the closure must also return the loss.

        Returns:
            The closure's loss, or None.

        Raises:
            InputError: If the model's trainable parameters have changed.
            SyncError: If the sync fails. The model is then that of the last sync.
        """
        if self._site.mesh is not None:
            fsdp.reshard(self._model)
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
                "fewsync: %s skips its first step, whose gradient was taken at weights other than "
                "rank 0's.",
                self._topology.peers.names[self._topology.peers.rank],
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
        """Ends the round now, and waits for the sync. Every rank must call it at the same point.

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
        """Ends training with a sync, after which ranks differ only in their `personal` tensors.

        Ranks may take different numbers of steps. A rank that is done waits here and takes part in
        the others' syncs, but does not count in their mean.

        To go back to earlier weights, such as the best ones, load them after this call. Weights
        that are loaded in the middle of a round count as that round's update, and the server steps
        on them.

        Raises:
            InputError: If the script has called `step` on `inner`, and never on this optimizer.
        """
        while not self._sync(finished=True):
            pass

    @contextmanager
    def shared_model(self) -> Iterator[nn.Module]:
        """Gives the model the weights of the last sync, for the duration of a `with` block.

        All ranks share those weights. Use this to evaluate or save in the middle of a round.
        Nothing is sent, so a single site may call it alone. Under `overlap`, the weights are those
        of the last sync whose result has been applied.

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
        """Returns this rank's state. As with any optimizer, save the model's state dict too.

        If each rank saves both at the same step, resuming is exact, even in the middle of a round.
        Under `overlap`, this call waits for any running sync, and saves its sums. Just after a
        blocking sync, all ranks can resume from rank 0's state or, if the model is sharded, from
        that of their peer at the first site. They then lose what each rank keeps to itself, which
        is any optimizer state that is not averaged, and whatever compression has left unsent.

        You may save all ranks under one key with `torch.distributed.checkpoint`, and each site then
        gets its own state back. That library stores each of the model's tensors only once, so this
        state also holds the rank's own weights and buffers where they may differ.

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
        weights = checkpoints.local_weights(self._model) if self._has_own_weights() else {}
        own = self._description() | {"training": training}
        return checkpoints.add_own_part(saved, own, weights, self._topology, self._token)

    def _has_own_weights(self) -> bool:
        """Returns whether other ranks of this launch may hold other weights. It sends nothing."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return False
        if self._loaded is not None or self._driver is None:
            return self._loaded is not None
        may_differ = self._site.mesh is not None or self._lighthouse is not None
        return may_differ or not self._driver.is_at_server()

    def _description(self) -> dict[str, Any]:
        """Returns what a checkpoint says about the optimizer that saved it."""
        return {
            "identity": self._identity,
            "parameters": self._parameters,
            "rank": self._topology.peers.rank,
            "ranks": self._topology.peers.size,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a saved state. You may load the model's weights before or after this call.

        Every rank of a site must call this, since they exchange values if their number has changed.

        Args:
            state_dict: This is the result of `state_dict`, either as it was returned or as
                `torch.distributed.checkpoint` loaded it.

        Raises:
            InputError: If the state is for another algorithm or model, or if another rank saved it
                in the middle of a round.
        """
        fsdp.reshard(self._model)
        saved = checkpoints.unpacked(state_dict, self._token)
        state = self._restored(saved.states)
        own, weights = state["own"], state["weights"] if saved.is_merged else {}
        # A site that the checkpoint lacks has read the first site's, and takes what is shared.
        is_new_site = saved.is_merged and own["site"]["number"] != self._topology.number
        if is_new_site and own["training"]:
            resharding.drop_entries(own, "worker/memory/", "memory/", "residuals/")
        self._weight_hooks.close()
        if weights and not is_new_site:
            for hook in checkpoints.keep_weights(self._model, weights):
                self._weight_hooks.enter_context(hook)
        rest = {"state": state["state"], "param_groups": state["groups"]}
        self._driver = None
        if self._inner is None:
            super().load_state_dict(rest)
            self._groups = self.__dict__.pop("param_groups")  # torch writes past the property
        else:
            # torch would round the state of a half-precision parameter, so it goes to the master.
            self._driver = self._new_driver() if own["training"] else None
            with self._on_masters():
                self._inner.load_state_dict(rest)
            if is_new_site and self._driver and (inner := self._driver.client.inner):
                inner.forget_unless_averaged(own["training"]["progress"]["round"] - 1)
        self._loaded = own["training"]
        has_other_facts = self._algorithm.asks_for and own["rank"] != self._topology.peers.rank
        if self._loaded and (is_new_site or has_other_facts):
            self._loaded["from_last_sync"] = True  # The saved round began with another's state.

    def _restored(self, saved: list[dict[str, Any]]) -> dict[str, Any]:
        """Checks the `saved` ranks' states, and returns a copy that fits this rank's shard."""
        site, sites = self._site, self._topology.peers.size
        is_alike = len(saved) == 1 and saved[0]["own"]["site"]["layout"] == site.layout
        state = copy.deepcopy(saved[0] if is_alike else resharding.outline(saved, site))
        length = 0 if self.sync_every == "auto" else self.sync_every
        state["own"] = own = migration.own_part(state["own"], self._model, sites, length)
        checkpoints.check_saved(own, self._description(), self._algorithm)
        if self._inner is not None:
            lr = rates_and_decays(state["groups"])[0]
            state["own"] = migration.add_state_of_hooks(own, self._algorithm, self._layout, lr)
        if is_alike:
            return resharding.revived(state, site, self._trainable[0].device)
        stepped = [parameter for group in self.param_groups for parameter in group["params"]]
        return resharding.resharded(state, saved, site, self._model, stepped)

    def _is_new(self) -> bool:
        return self._driver is None and self._loaded is None

    @torch.no_grad()
    def _sync(self, finished: bool) -> bool:
        self._bypass.check()
        self._meet_ranks()
        return self._current_driver().sync(finished)

    def _meet_ranks(self) -> bool:
        """At the first step, checks that all ranks are in one round, and starts any new run.

        Returns whether this rank's weights changed.
        """
        if self._has_met_ranks and not self._is_new():
            return False
        fsdp.reshard(self._model)
        site, peers = self._site, self._topology.peers
        if not self._has_met_ranks:
            site.transport.prefer_nccl(self._trainable[0].device)
            if not self._overlap:  # NCCL cannot carry a sync beside the script's own collectives.
                peers.prefer_nccl(self._trainable[0].device)
        self._has_met_ranks = True
        if self._lighthouse is not None:  # A site that catches up receives no frozen weights.
            frozen = (fsdp.local_of(p) for p in self._model.parameters() if not p.requires_grad)
            checksums = site.transport.gather(checksum(frozen))
            self._lighthouse.settings["a checksum of the frozen parameters"] = checksums
        # Send a full-sized header, since gloo aborts on a message of an unexpected size.
        number = 0 if self._is_new() else self._current_driver().server.steps + 1
        header = SyncHeader(number, rates_and_decays=rates_and_decays(self.param_groups))
        gather_headers(site, peers, header._replace(times=Times() if self._auto else ()))
        return self._is_new() and self._start()

    def _start(self) -> bool:
        """Starts from rank 0's current weights, or from those of the run that this site joins.

        Returns whether this rank's weights changed.
        """
        own = cloned(shared_buffers(self._model))
        # A first batch may have made or resized a buffer on only some ranks.
        site, peers = self._site, self._topology.peers
        first, *others = chain(*peers.gather(site.transport.gather(shapes_of(own))))
        common = {n: own[n].clone() for n in first if all(o.get(n) == first[n] for o in others)}
        replaced = site.copy_from_first(peers, list(self._model.parameters()))
        site.copy_from_first(peers, list(common.values()))
        self._driver = self._new_driver()
        self._driver.start({n: b for n, b in common.items() if n not in self._personal})
        if self._lighthouse is not None:
            x = self._driver.server.x
            self._driver.sync(finished=False)
            replaced = not torch.equal(x, self._driver.server.x)
        if not replaced:  # Keep the first batch's update to the running statistics.
            set_buffers(self._model, own)
        return replaced

    def _current_driver(self) -> Driver:
        """Returns the driver, after applying any loaded state to it.

        Loading is deferred until now, since the model's weights may be loaded after the optimizer.
        """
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
        if self._site.mesh is None:
            weights = FlatWeights(self._named, share, self._model)
        else:
            weights = fsdp.ShardedWeights(self._named, self._model, self._site)
        if self._inner is not None:
            assert isinstance(algorithm, LocalSteps)
            inner = InnerOptimizer(algorithm, weights, self._inner, self._inner_state, self._site)
        client = LocalClient(
            algorithm,
            self._layout,
            self._model,
            weights,
            inner,
            self._site,
            self._facts,
            self._personal,
        )
        groups = partial(getattr, self, "param_groups")
        schedule = Schedule(groups, self._schedulers) if self._lighthouse or self._auto else None
        return Driver(client, groups, self._synchronise, self._overlap, self._auto, schedule)

    def _on_masters(self) -> AbstractContextManager[None]:
        inner = self._driver and self._driver.client.inner
        return inner.on_masters() if inner else nullcontext()
