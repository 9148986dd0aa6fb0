"""Syncs among sites that may join and leave.

At each sync, a site's first rank asks the lighthouse who takes part. Every rank then connects to
its peers at those sites, and the site catches up if it is behind. A sync that fails on any rank is
tried again by the whole site, with the next quorum, so the sites that remain lose no work.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fewsync.core.errors import InputError
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.core.transport import SyncError, Transport
from fewsync.distributed.all_reduce import AllReduce
from fewsync.distributed.lighthouse import Lighthouse, Plan, parsed, store_at
from fewsync.distributed.overlap import in_background
from fewsync.distributed.quorum import UNNAMED_RUN, History
from fewsync.distributed.schedule import Place
from fewsync.distributed.secret import Secret, SignedStore
from fewsync.distributed.sharded import local_values
from fewsync.distributed.site import Site, SiteError
from fewsync.distributed.sync import GlobalState, SyncRequest, SyncResult, shapes_of, synchronise
from fewsync.distributed.topology import Topology

logger = logging.getLogger("fewsync")


class ElasticSync:
    """Runs each sync among the sites of a quorum. Every rank of a site makes one.

    Args:
        name: The other sites know this site by this name. The default is its address.
        settings: These must match the settings of the run that this site joins.
        tensors: This describes each of the model's tensors, so that an error can name one that
            differs.
    """

    def __init__(
        self,
        address: str,
        name: str | None,
        timeout: float,
        topology: Topology,
        all_reduce: AllReduce,
        settings: Mapping[str, Any],
        tensors: Mapping[str, str],
    ) -> None:
        self._site, self._all_reduce = topology.site, all_reduce
        self.settings = dict(settings)
        self.first_batch: int | None = None
        """A checksum of this site's first batch, if no other site may have the same."""
        # A failed try loses no work, so give up early enough for another try to fit in the timeout.
        self._try_timeout = timeout / 2
        self._secret = topology.everywhere(lambda: Secret.for_lighthouse(parsed(address)[1]))
        if len(set(self._site.transport.gather(self._secret.sign("key").hex()[:8]))) > 1:
            raise InputError("The ranks of this site have different values of FEWSYNC_SECRET.")

        def connect() -> Lighthouse | None:
            own = self._site.sync_transport
            arguments = address, name, timeout, self._secret, self.settings, tensors, own
            return Lighthouse(*arguments) if self._site.leads else None

        self.lighthouse = topology.everywhere(connect)
        self._peers: Transport | None = None

    def note_step(self) -> None:
        if self.lighthouse is not None:
            self.lighthouse.heartbeat.note_step()

    def synchronise(self, request: SyncRequest) -> SyncResult:
        with self._site.syncing():
            state = request.global_state
            # The ranks also meet here, so that a site with a hung rank asks for no quorum.
            version = self._site.transport.gather(state.version or _contents(state))
            state = state._replace(version=state.version or self._secret.digest(version))
            if state.steps and not state.history.run:
                state = state._replace(history=UNNAMED_RUN)
            # `request.place` is set again only if this site has to catch up.
            request.global_state, place, request.place = state, request.place, None
            with self.lighthouse.syncing() if self.lighthouse else nullcontext():
                result = self._retrying(request, place)
        if not all(header.finished for header in result.headers):
            self.note_step()
        return result

    def _retrying(self, request: SyncRequest, place: Place | None) -> SyncResult:
        failure = None
        while True:
            began = time.perf_counter()
            try:
                plan = Plan(
                    *self._site.transport.from_leader(partial(self._plan, request, failure))
                )
            except BaseException:
                self._peers = None  # The other sites then stop waiting for this rank.
                raise
            try:
                result = self._attempt(request, place, plan, began)
            except SyncError as error:
                self._peers, failure = None, str(error)
                if isinstance(error, SiteError):
                    raise
                continue
            if self.lighthouse is not None:
                self.lighthouse.note_success(plan)
            return result

    def _plan(self, request: SyncRequest, failure: str | None) -> Plan:
        assert self.lighthouse is not None
        is_connected = self._peers is not None
        return self.lighthouse.plan(request, self.first_batch, is_connected, failure)

    def _attempt(
        self, request: SyncRequest, place: Place | None, plan: Plan, began: float
    ) -> SyncResult:
        """Tries the sync once, on a copy. `request` changes only if this site catches up."""
        site, history = self._site, History(*plan.history)
        if plan.group == plan.token:
            self._peers = None  # Its connections close first.
            self._peers = site.together(partial(self._joined, plan))
        peers, waited = self._peers, time.perf_counter() - began
        assert peers is not None
        if plan.behind:
            state, place = request.global_state, request.place or place
            state, place = caught_up(site, peers, state, place, plan.leader, plan.behind)
            if peers.rank in plan.behind:
                if request.header.has_update and site.leads:
                    _warn_of_dropped_round(plan.sites[plan.leader])
                _drop_round(request, state._replace(version=plan.version, history=history))
                request.place = place

        tried = replace(request, update=cloned(request.update), residuals=cloned(request.residuals))
        result = synchronise(site, peers, self._all_reduce, tried)
        result.seconds, result.place = (
            (result.seconds[0] + waited, result.seconds[1]),
            request.place,
        )
        result.names = [each.rpartition("/")[0] for each in plan.sites]
        result.global_state = result.global_state._replace(
            version=plan.token if any(header.calls for header in result.headers) else plan.version,
            history=history.extended(plan.group, plan.steps, plan.quorum),
        )
        return result

    def _joined(self, plan: Plan) -> Transport:
        """Connects to this rank's peers, and checks that each of them knows the secret."""
        labels, token = [f"site {each}" for each in plan.sites], f"{plan.token}/{self._site.rank}"
        if len(labels) == 1:
            return Transport(None, self._try_timeout, labels)

        def connect() -> Any:
            addresses = SignedStore(store_at(plan.store, self._try_timeout), token, self._secret)
            timeout = timedelta(seconds=self._try_timeout)
            return dist.ProcessGroupGloo(addresses, plan.own, len(labels), timeout)

        # Connect in a thread, since gloo would try several times, each for the whole timeout.
        joining = in_background(connect, daemon=True)
        try:
            group = joining.result(self._try_timeout)
        except (RuntimeError, TimeoutError) as error:
            raise SyncError(
                f"Could not connect to all of {', '.join(labels)}. Sites must reach one another on "
                f"any port, through the interface in GLOO_SOCKET_IFNAME. The cause: {error!r}"
            ) from None
        # Every sum and every catching up goes through this transport.
        transport = Transport(group, self._try_timeout, labels)
        self._secret.prove(transport, token)
        return transport


def caught_up(
    site: Site,
    peers: Transport,
    own: GlobalState,
    place: Place | None,
    leader: int,
    behind: Sequence[int],
) -> tuple[GlobalState, Place | None]:
    """Sends the leading site's state and schedule position to the sites that are `behind`.

    Every rank calls this, and gets back the state and position to continue from.
    """
    tensors, server, is_behind = own.tensors(), own.server, peers.rank in behind
    header = [shapes_of(tensors), server.steps, own.steps, place] if peers.rank == leader else None
    shapes, rounds, steps, at = site.together(partial(peers.gather, header))[leader]
    if is_behind:
        tensors = {
            name: server.x.new_empty(shape, dtype=getattr(torch, dtype))
            for name, (shape, dtype) in shapes.items()
        }
    for name in shapes:
        share = site.take(tensors[name].contiguous())
        site.together(partial(peers.send, share, leader, behind))
        if is_behind:
            site.put(share, tensors[name])
    if not is_behind:
        return own, place
    healed = GlobalState.of(server.algorithm, server.layout, tensors, rounds, steps)
    return healed, Place(*at) if at else None


def _contents(state: GlobalState) -> tuple[int, int]:
    tensors = state.tensors()
    return state.steps, checksum(local_values(tensors[name]) for name in sorted(tensors))


def _warn_of_dropped_round(leader: str) -> None:
    logger.warning(
        "fewsync: this site missed a sync, so it drops its round and takes the model of site %s. "
        "If it is slow, use sync_every='auto', or raise the lighthouse's join timeout.",
        leader,
    )


def _drop_round(request: SyncRequest, state: GlobalState) -> None:
    """Takes the leader's state, and drops this site's update, which came from an outdated model."""
    request.global_state, request.update, request.inner_tensors = state, {}, {}
    request.header = request.header._replace(
        round=state.server.steps + 1, calls=0, has_update=False, failed=False
    )
