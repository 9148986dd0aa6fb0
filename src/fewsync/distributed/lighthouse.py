"""Syncs among sites that may join and leave. torchft's lighthouse says who takes part in each sync.

At each sync, a site asks the lighthouse for a quorum, which is the list of live sites. It connects
to those that know the secret, and catches up if it is behind. A sync that fails is tried again with
the next quorum, so the sites that remain lose no work.

This module uses torchft's coordination API and not its `Manager`. The `Manager` identifies a group
by a number that a restarted lighthouse gives out again, and compares histories only by their
length.
"""

import logging
import math
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.ranks import PATIENCE
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.core.transport import SyncError, Transport
from fewsync.distributed.all_reduce import AllReduce
from fewsync.distributed.overlap import in_background
from fewsync.distributed.quorum import UNNAMED_RUN, Report, leader_of, members_of, verified
from fewsync.distributed.schedule import Place
from fewsync.distributed.secret import Secret, SignedStore
from fewsync.distributed.sync import GlobalState, SyncRequest, SyncResult, shapes_of, synchronise

try:
    from torchft.coordination import LighthouseClient
except ImportError as error:
    raise ImportError("lighthouse= needs torchft. Run: pip install 'fewsync[torchft]'") from error

logger = logging.getLogger("fewsync")

_GIVE_UP = 1800.0
"""A site that has been in the run tries to get back in for this many seconds."""
_TRIES_TO_JOIN = 3
"""A new site gives up after this many tries, since an unreachable site holds up the others."""
_BEAT_SECONDS = 0.5


class _NotYet(Exception):
    """Signals that this site must not sync with the current quorum.

    The site keeps asking for a new quorum, and raises `error` if none suits it within `seconds`.
    """

    def __init__(self, error: FewsyncError, seconds: float) -> None:
        self.error, self.deadline = error, time.monotonic() + seconds


class _Heartbeat:
    """Tells the lighthouse that a site is stepping or syncing, so that a hung site is left out."""

    def __init__(self, client: Any, name: str, timeout: float) -> None:
        self._client, self._name, self._timeout = client, name, timeout
        self.last_active, self.syncing, self._stopped = time.monotonic(), False, threading.Event()
        self.last_refused = -math.inf
        self._thread = threading.Thread(target=self._beat, name="fewsync-heart", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            if self.syncing or time.monotonic() - self.last_active < self._timeout:
                try:
                    self._client.heartbeat(self._name, timedelta(seconds=2))
                except TimeoutError:
                    continue
                except RuntimeError:  # The client connects again by itself.
                    self.last_refused = time.monotonic()

    def pause(self) -> None:
        """Stops beating until the next step or sync, so that no site waits for this one."""
        self.last_active = -math.inf

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Lighthouse:
    """Runs each sync among the sites of a quorum.

    Args:
        settings: These must match the settings of the run that this site joins.
        tensors: This describes each of the model's tensors, so that an error can name one that
            differs.
    """

    def __init__(
        self,
        address: str,
        timeout: float,
        all_reduce: AllReduce,
        settings: Mapping[str, Any],
        tensors: Mapping[str, str],
    ) -> None:
        self._timeout, self._all_reduce = timeout, all_reduce
        # A failed try loses no work, so give up early enough for another try to fit in the timeout.
        self._try_timeout = timeout / 2
        self.settings, self._tensors = dict(settings), tensors
        self.first_batch: int | None = None
        """A checksum of this site's first batch, if no other site may have the same."""
        self._url, host, port = _parsed(address)
        self._secret = Secret.for_lighthouse(host)
        try:
            self._client = LighthouseClient(self._url, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise SyncError(
                f"No lighthouse answers at {address}. Start one with: torchft_lighthouse "
                f"--min_replicas 1 --bind {address}. The cause: {error}"
            ) from None
        self._store, own = _store_towards(host, port)
        self._store.set("tensors", " ".join(map(self._digest, tensors.values())))
        self._store_address = f"{own}:{self._store.port}"
        self._name = f"{own}/{uuid.uuid4().hex[:6]}"
        self._heartbeat = _Heartbeat(self._client, self._name, timeout)
        self._heartbeat.pause()
        weakref.finalize(self, self._heartbeat.stop)
        self._transport: Transport | None = None
        self._group = ""
        """The name of the quorum for which `_transport` was made."""
        self._last_sites: list[str] = []
        self._last_quorum: int | None = None
        self._had_company = self._missed_a_quorum = False

    def note_step(self) -> None:
        self._heartbeat.last_active = time.monotonic()

    def synchronise(self, request: SyncRequest) -> SyncResult:
        state = request.global_state
        if not state.version:
            tensors = state.tensors()
            contents = checksum(tensors[name] for name in sorted(tensors))
            state = state._replace(version=self._digest((state.steps, contents)))
        if state.steps and not state.history.run:
            state = state._replace(history=UNNAMED_RUN)
        # `request.place` is set again only if this site has to catch up.
        request.global_state, place, request.place = state, request.place, None
        self._heartbeat.syncing = True
        try:
            result = self._retrying(request, place)
        finally:
            self._heartbeat.syncing = False
            self._heartbeat.pause()
        if not all(header.finished for header in result.headers):
            self.note_step()
        return result

    def _retrying(self, request: SyncRequest, place: Place | None) -> SyncResult:
        deadline, tries = time.monotonic() + max(_GIVE_UP, self._timeout), 0
        objection: _NotYet | None = None
        while True:
            try:
                return self._attempt(request, place, deadline)
            except _NotYet as raised:
                if objection is None:
                    logger.warning("fewsync: waiting for other sites of this run.")
                    objection = raised
                if time.monotonic() > objection.deadline:
                    raise objection.error from None
                time.sleep(_BEAT_SECONDS / 5)  # It keeps asking, or the others would wait for it.
            except SyncError as error:
                self._transport, self._group, tries = None, "", tries + 1
                newcomer = not self._last_sites and tries == _TRIES_TO_JOIN
                exiting = not threading.main_thread().is_alive()
                if newcomer or exiting or time.monotonic() > deadline:
                    raise
                cause = str(error).partition(" The cause:")[0]
                logger.warning("fewsync: trying the sync again. %s", cause)

    def _attempt(self, request: SyncRequest, place: Place | None, deadline: float) -> SyncResult:
        """Tries the sync once, on a copy. `request` changes only if this site catches up."""
        began, state = time.perf_counter(), request.global_state
        own = self._report(request)
        quorum = self._quorum(own, deadline)
        token = f"{quorum.created.seconds}.{quorum.created.nanos:09}"
        sites, strangers = verified(quorum.participants, self._secret)
        if self._name not in sites or sites[self._name].request != own.request:
            raise SyncError("The lighthouse answered an earlier request.")
        last = state.history.quorum if self._last_quorum is None else self._last_quorum
        self._missed_a_quorum |= quorum.quorum_id > last + 1
        self._last_quorum = quorum.quorum_id

        leader = leader_of(sites)
        names, leading = members_of(sites, leader), sites[leader]
        if self._name not in names:
            raise InputError(self._why_left_out(own, leading))
        self._check_company([sites[name] for name in names], strangers)

        groups = {sites[name].group for name in names}
        if self._transport is None or _labels(names) != self._transport.names or len(groups) > 1:
            self._transport = None  # Its connections close first.
            self._transport = self._joined(names, leading.store, token)
            self._group = token
        transport = self._transport
        behind = [i for i, name in enumerate(names) if sites[name].version != leading.version]
        waited = time.perf_counter() - began
        if behind:
            place = request.place or place
            current, place = caught_up(transport, state, place, names.index(leader), behind)
            if transport.rank in behind:
                current = current._replace(version=leading.version, history=leading.history)
                _drop_round(request, current, leader)
                request.place = place

        tried = replace(request, update=cloned(request.update), residuals=cloned(request.residuals))
        result = synchronise(transport, self._all_reduce, tried)
        result.seconds, result.place = (
            (result.seconds[0] + waited, result.seconds[1]),
            request.place,
        )
        result.global_state = result.global_state._replace(
            version=token if any(header.calls for header in result.headers) else leading.version,
            history=leading.history.extended(self._group, leading.steps, quorum.quorum_id),
        )
        if len(names) > 1:
            self._had_company, self._missed_a_quorum = True, False
        if names != self._last_sites:
            logger.warning("fewsync: the sites are now %s.", ", ".join(names))
            self._last_sites = names
        return result

    def _report(self, request: SyncRequest) -> Report:
        state = request.global_state
        return Report(
            history=state.history,
            steps=state.steps,
            version=state.version,
            settings=" ".join(map(self._digest, self.settings.values())),
            store=self._store_address,
            group=self._group,
            is_running=bool(self._last_sites),
            had_company=self._had_company,
            has_work=request.header.calls > 0,
            batches="" if self.first_batch is None else self._digest(self.first_batch),
            request=uuid.uuid4().hex[:6],
        )

    def _digest(self, value: Any) -> str:
        """Returns a keyed hash of `value`, which sites can compare without revealing the value."""
        return self._secret.sign("digest", str(value)).hex()[:8]

    def _check_company(self, members: Sequence[Report], strangers: int) -> None:
        """Raises `_NotYet` if this site would train apart from the run that it should join.

        `strangers` is the size of the largest group of sites that share a different secret.
        """
        # Nobody can tell which secret is the right one, so the larger group wins. Sites that have
        # already synced together always carry on.
        backing = len(members) + any(site.is_running for site in members)
        if strangers >= backing and not any(site.had_company for site in members):
            # A site that was outnumbered must not carry on alone once the others have finished.
            self._missed_a_quorum |= strangers > len(members)
            error: FewsyncError = InputError(
                f"FEWSYNC_SECRET is {'different' if self._secret.is_set else 'not set'} here, so "
                f"the other sites at {self._url} do not let this one in. Set it to the same secret "
                "at every site."
            )
            raise _NotYet(error, min(PATIENCE, self._try_timeout))
        if len(members) == 1 and self._missed_a_quorum:
            error = SyncError(
                f"Other sites have trained at {self._url} without this one, and have since "
                "finished, died or gone idle, so this site would end alone with another model. "
                "Take the model from a site that finished. If the sites pause for long, raise "
                "timeout. To begin or resume a run from this site, restart the lighthouse."
            )
            raise _NotYet(error, self._try_timeout)

    def _why_left_out(self, own: Report, leading: Report) -> str:
        """Returns the error message that explains why this site cannot join the leader's run."""
        digests = own.settings.split(), leading.settings.split()
        for (name, value), ours, theirs in zip(self.settings.items(), *digests, strict=False):
            if ours != theirs:
                if name == "the model's structure":
                    name, value = self._other_tensor(leading.store)
                return (
                    f"The sites must agree, but {name} is {value} here, and something else in the "
                    f"run at {self._url}."
                )
        if own.history.run not in ("", leading.history.run):
            return (
                f"This site's model, at step {own.steps}, is from another run than the one at "
                f"{self._url}, which is at step {leading.steps}. To join that run, start this site "
                "without its checkpoint. To resume this site's run, stop the other sites, restart "
                "the lighthouse, and start this site first."
            )
        return (
            "This site takes the same batches as another, and so would add nothing. Give each site "
            "its own data, or shuffle it and leave data_seed unset."
        )

    def _other_tensor(self, store: str) -> tuple[str, object]:
        """Returns the name and description of the first tensor that differs from the leader's."""
        theirs = self._store_at(store).get("tensors").decode().split()
        for (name, described), digest in zip(self._tensors.items(), [*theirs, ""], strict=False):
            if self._digest(described) != digest:
                return name, described
        return "the number of the model's tensors", len(self._tensors)

    def _store_at(self, address: str) -> Any:
        host, _, port = address.rpartition(":")
        timeout = timedelta(seconds=self._try_timeout)
        return dist.TCPStore(host, int(port), timeout=timeout, wait_for_workers=False)  # type: ignore[attr-defined]

    def _quorum(self, own: Report, deadline: float) -> Any:
        """Asks the lighthouse for a quorum until one arrives, or raises after the `deadline`."""
        said, began = False, time.monotonic()
        ask = partial(self._client.quorum, self._name, store_address=self._store_address)
        ask = partial(ask, step=own.steps, world_size=1, data=own.signed(self._name, self._secret))
        answer = None
        while time.monotonic() < deadline and threading.main_thread().is_alive():
            # A restarted lighthouse would give the first site a quorum of its own, so wait until
            # the other sites' heartbeats have reached it.
            if (
                answer is None
                and time.monotonic() - self._heartbeat.last_refused < 3 * _BEAT_SECONDS
            ):
                time.sleep(_BEAT_SECONDS / 5)
            elif answer is None:  # Ask in a thread, since the call ignores Ctrl-C.
                limit = timedelta(seconds=deadline - time.monotonic())
                answer = in_background(partial(ask, timeout=limit), daemon=True)
            elif wait([answer], _BEAT_SECONDS).done:
                if answer.exception() is None:
                    return answer.result()
                answer, self._heartbeat.last_refused = None, time.monotonic()
            if not said and time.monotonic() - began > min(PATIENCE, self._timeout):
                logger.warning(
                    "fewsync: waiting for a quorum from the lighthouse at %s.", self._url
                )
                said = True
        raise SyncError(f"The lighthouse at {self._url} has given no quorum.")

    def _joined(self, names: list[str], store: str, token: str) -> Transport:
        """Connects to the sites in `names`, and checks that each of them knows the secret."""
        labels = _labels(names)
        if len(names) == 1:
            return Transport(None, self._try_timeout, labels)

        def connect() -> Any:
            addresses = SignedStore(self._store_at(store), token, self._secret)
            timeout = timedelta(seconds=self._try_timeout)
            return dist.ProcessGroupGloo(addresses, names.index(self._name), len(names), timeout)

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
    transport: Transport, own: GlobalState, place: Place | None, leader: int, behind: Sequence[int]
) -> tuple[GlobalState, Place | None]:
    """Sends the leader's state and schedule position to the sites that are `behind`.

    Every site calls this, and gets back the state and position to continue from.
    """
    tensors, server = own.tensors(), own.server
    header = [shapes_of(tensors), server.steps, own.steps, place]
    shapes, rounds, steps, at = transport.gather(header if transport.rank == leader else None)[
        leader
    ]
    if transport.rank in behind:
        tensors = {
            name: server.x.new_empty(shape, dtype=getattr(torch, dtype))
            for name, (shape, dtype) in shapes.items()
        }
    for name in shapes:
        transport.send(tensors[name].contiguous(), leader, behind)
    if transport.rank not in behind:
        return own, place
    healed = GlobalState.of(server.algorithm, server.layout, tensors, rounds, steps)
    return healed, Place(*at) if at else None


def _labels(names: list[str]) -> list[str]:
    return [f"site {name}" for name in names]


def _drop_round(request: SyncRequest, state: GlobalState, leader: str) -> None:
    """Takes the leader's state, and drops this site's update, which came from an outdated model."""
    if request.header.has_update:
        logger.warning(
            "fewsync: this site missed a sync, so it drops its round and takes the model of site "
            "%s. If it is slow, use sync_every='auto', or raise the lighthouse's join timeout.",
            leader,
        )
    request.global_state, request.update, request.inner_tensors = state, {}, {}
    request.header = request.header._replace(
        round=state.server.steps + 1, calls=0, has_update=False, failed=False
    )


def _parsed(address: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        if parts.hostname and parts.port:
            return parts.geturl(), parts.hostname, parts.port
    except (TypeError, ValueError):
        pass
    raise InputError(f'lighthouse must be such as "10.0.0.1:29510", not {address!r}.')


def _store_towards(host: str, port: int) -> tuple[Any, str]:
    """Returns a key-value store for the sites' rendezvous, and the address that it listens on.

    The store listens only on the address from which this site reaches the lighthouse.
    """
    with socket.create_connection((host, port)) as probe:
        family, own = probe.family, probe.getsockname()[0]
    listener = socket.create_server((own, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(  # type: ignore[attr-defined]
        own, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, own
