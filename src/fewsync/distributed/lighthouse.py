"""Sites that come and go. torchft's lighthouse says who takes part in each sync.

At each sync a site asks for a quorum, joins that quorum's process group, and is healed if it is
behind. A sync that fails is tried again with the next quorum, so those who stay lose no work.

This uses torchft's coordination API and not its `Manager`, which tells groups apart by a number
that a restarted lighthouse gives out again, and histories only by their length.
"""

import logging
import math
import socket
import threading
import time
import uuid
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from fewsync.core.errors import InputError
from fewsync.core.ranks import PATIENCE
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.core.transport import SyncError, Transport
from fewsync.distributed.all_reduce import AllReduce
from fewsync.distributed.overlap import in_background
from fewsync.distributed.sync import GlobalState, SyncRequest, SyncResult, shapes_of, synchronise

try:
    from torchft import ProcessGroupGloo
    from torchft.coordination import LighthouseClient
except ImportError as error:
    raise ImportError("lighthouse= needs torchft. Run: pip install 'fewsync[torchft]'") from error

logger = logging.getLogger("fewsync")

_GIVE_UP = 1800.0
"""Seconds for which a site that has been in the run tries to get back into it."""
_TRIES_TO_JOIN = 3
"""A newcomer that the others cannot reach holds them up, so it gives up early."""
_BEAT_SECONDS = 0.5


class _Heartbeat:
    """Beats while a site steps or syncs. One that hangs falls silent, and is left out."""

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

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Lighthouse:
    """Runs each sync among the sites of a quorum. `settings` must be those of the run it joins."""

    def __init__(
        self, address: str, timeout: float, all_reduce: AllReduce, settings: Mapping[str, Any]
    ) -> None:
        self._timeout, self._all_reduce = timeout, all_reduce
        # A failed try loses no work, so give up early enough for a second to fit in the timeout.
        self._try_timeout = timeout / 2
        self.settings = dict(settings)
        self._url, host, port = _parsed(address)
        try:
            self._client = LighthouseClient(self._url, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise SyncError(
                f"No lighthouse answers at {address}. Start one with: torchft_lighthouse "
                f"--min_replicas 1 --bind {address}. The cause: {error}"
            ) from None
        self._store, own = _store_towards(host, port)
        self._store_address = f"{own}:{self._store.port}"
        self._name = f"{own}/{uuid.uuid4().hex[:6]}"
        self._heartbeat = _Heartbeat(self._client, self._name, timeout)
        self._heartbeat.last_active -= timeout  # Nobody should wait for it until it steps.
        weakref.finalize(self, self._heartbeat.stop)
        self._transport: Transport | None = None
        self._group = ""
        """Names the quorum that made `_transport`."""
        self._last_sites: list[str] = []

    def note_step(self) -> None:
        self._heartbeat.last_active = time.monotonic()

    def synchronise(self, request: SyncRequest) -> SyncResult:
        if not request.global_state.version:
            tensors = request.global_state.tensors()
            version = str(checksum(tensors[name] for name in sorted(tensors)))
            request.global_state = request.global_state._replace(version=version)
        deadline, tries = time.monotonic() + max(_GIVE_UP, self._timeout), 0
        self._heartbeat.syncing = True
        try:
            while True:
                try:
                    result = self._attempt(request, deadline)
                    break
                except SyncError as error:
                    self._transport, self._group, tries = None, "", tries + 1
                    newcomer = not self._last_sites and tries == _TRIES_TO_JOIN
                    exiting = not threading.main_thread().is_alive()
                    if newcomer or exiting or time.monotonic() > deadline:
                        raise
                    cause = str(error).partition(" The cause:")[0]
                    logger.warning("fewsync: trying the sync again. %s", cause)
        finally:
            self._heartbeat.syncing = False
        self.note_step()
        if all(header.finished for header in result.headers):  # Stop beating, so that none wait.
            self._heartbeat.last_active -= self._timeout
        return result

    def _attempt(self, request: SyncRequest, deadline: float) -> SyncResult:
        """One try. It works on a copy, and changes `request` only if this site is healed."""
        began, state = time.perf_counter(), request.global_state
        checksums = [f"{zlib.crc32(str(value).encode()):x}" for value in self.settings.values()]
        own: dict[str, Any] = {
            "group": self._group,
            "version": state.version,
            "progress": [state.server.steps, state.steps, request.header.calls > 0],
            "settings": " ".join(checksums),
            "request": uuid.uuid4().hex[:6],
        }
        quorum = self._quorum(own, deadline)
        token = f"{quorum.created.seconds}.{quorum.created.nanos}"
        everyone = {site.replica_id: site for site in quorum.participants}
        leader = leader_of({name: site.data for name, site in everyone.items()})
        settings = everyone[leader].data["settings"]
        names = sorted(name for name, m in everyone.items() if m.data["settings"] == settings)
        if everyone[self._name].data != own:
            raise SyncError("The lighthouse answered an earlier request.")
        if self._name not in names:
            pairs = zip(self.settings.items(), checksums, settings.split(), strict=False)
            name, value = next(setting for setting, ours, theirs in pairs if ours != theirs)
            raise InputError(
                f"The sites must agree, but {name} is {value} here, and something else in the run "
                f"at {self._url}."
            )

        groups = {everyone[name].data["group"] for name in names}
        if self._transport is None or _labels(names) != self._transport.names or len(groups) > 1:
            self._transport = None  # Its connections close first.
            self._transport = self._joined(names, everyone[leader].store_address, token)
            self._group = token
        transport, version = self._transport, everyone[leader].data["version"]
        behind = [i for i, name in enumerate(names) if everyone[name].data["version"] != version]
        waited = time.perf_counter() - began
        if behind:
            current = healed(transport, state, names.index(leader), behind)
            if transport.rank in behind:
                _drop_round(request, current._replace(version=version), leader)

        tried = replace(request, update=cloned(request.update), residuals=cloned(request.residuals))
        result = synchronise(transport, self._all_reduce, tried)
        result.seconds = result.seconds[0] + waited, result.seconds[1]
        if any(header.calls for header in result.headers):
            result.global_state = result.global_state._replace(version=token)
        if names != self._last_sites:
            logger.warning("fewsync: the sites are now %s.", ", ".join(names))
            self._last_sites = names
        return result

    def _quorum(self, own: dict[str, Any], deadline: float) -> Any:
        said, began = False, time.monotonic()
        ask = partial(self._client.quorum, self._name, store_address=self._store_address)
        ask = partial(ask, step=own["progress"][0], world_size=1, data=own)
        answer = None
        while time.monotonic() < deadline and threading.main_thread().is_alive():
            # A new lighthouse gives the first site a quorum alone, unless it has heard the others.
            if (
                answer is None
                and time.monotonic() - self._heartbeat.last_refused < 3 * _BEAT_SECONDS
            ):
                time.sleep(_BEAT_SECONDS / 5)
            elif answer is None:  # In a thread, since the call hears no Ctrl-C.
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
        labels = _labels(names)
        if len(names) == 1:
            return Transport(None, self._try_timeout, labels)
        group = ProcessGroupGloo(timedelta(seconds=self._try_timeout))
        place = f"{store}/{token}", self._name, names.index(self._name), len(names)
        # gloo would try again several times, each for the whole timeout.
        joining = in_background(partial(group.configure, *place), daemon=True)
        try:
            joining.result(self._try_timeout)
        except (RuntimeError, TimeoutError) as error:
            raise SyncError(
                f"Could not connect to all of {', '.join(labels)}. Sites must reach one another on "
                f"any port, through the interface in GLOO_SOCKET_IFNAME. The cause: {error!r}"
            ) from None
        return Transport(group.parent, self._try_timeout, labels)


def leader_of(sites: Mapping[str, Mapping[str, Any]]) -> str:
    """The site that has come furthest. Of histories as long, the one that most sites share."""
    sharing = Counter((site["version"], site["settings"]) for site in sites.values())

    def standing(name: str) -> tuple[Any, ...]:
        site = sites[name]
        return site["progress"], sharing[site["version"], site["settings"]], name

    return max(sites, key=standing)


def healed(
    transport: Transport, own: GlobalState, leader: int, behind: Sequence[int]
) -> GlobalState:
    """Every site calls this. Those `behind` get the leader's state, as plain tensors."""
    tensors, server = own.tensors(), own.server
    header = [shapes_of(tensors), server.steps, own.steps] if transport.rank == leader else None
    shapes, rounds, steps = transport.gather(header)[leader]
    if transport.rank in behind:
        tensors = {
            name: server.x.new_empty(shape, dtype=getattr(torch, dtype))
            for name, (shape, dtype) in shapes.items()
        }
    for name in shapes:
        transport.send(tensors[name].contiguous(), leader, behind)
    return (
        GlobalState.of(server.algorithm, tensors, rounds, steps)
        if transport.rank in behind
        else own
    )


def _labels(names: list[str]) -> list[str]:
    return [f"site {name}" for name in names]


def _drop_round(request: SyncRequest, state: GlobalState, leader: str) -> None:
    """Take the leader's state, since this site's update was measured from an outdated model."""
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
    """A store for the rendezvous, on the one address by which this site reaches the lighthouse."""
    with socket.create_connection((host, port)) as probe:
        family, own = probe.family, probe.getsockname()[0]
    listener = socket.create_server((own, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(  # type: ignore[attr-defined]
        own, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, own
