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
from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from fewsync.core.errors import InputError
from fewsync.core.ranks import PATIENCE
from fewsync.core.state import cloned
from fewsync.core.storage import checksum
from fewsync.distributed.exchange import Offer, Outcome, Shared, exchange
from fewsync.distributed.healing import healed, leader_of
from fewsync.distributed.link import Link, SyncError
from fewsync.distributed.overlap import in_background
from fewsync.distributed.sums import Summation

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
_BEAT = 0.5


class _Heart:
    """Beats while a site steps or syncs. One that hangs falls silent, and is left out."""

    def __init__(self, client: Any, name: str, timeout: float) -> None:
        self._client, self._name, self._timeout = client, name, timeout
        self.last_sign, self.syncing, self._stopped = time.monotonic(), False, threading.Event()
        self.last_refused = -math.inf
        self._thread = threading.Thread(target=self._beat, name="fewsync-heart", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while not self._stopped.wait(_BEAT):
            if self.syncing or time.monotonic() - self.last_sign < self._timeout:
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
    """Takes the place of a fixed `Link`. `settings` must be those of the run that it joins."""

    def __init__(
        self, address: str, timeout: float, summation: Summation, settings: Mapping[str, Any]
    ) -> None:
        self._timeout, self._summation = timeout, summation
        # A try costs no work, and the next one should be over within the timeout too.
        self._silence = timeout / 2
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
        self._heart = _Heart(self._client, self._name, timeout)
        self._heart.last_sign -= timeout  # Nobody should wait for a site that has yet to step.
        weakref.finalize(self, self._heart.stop)
        self._link: Link | None = None
        self._group = ""
        """Names the quorum that made `_link`."""
        self._met: list[str] = []

    def alive(self) -> None:
        self._heart.last_sign = time.monotonic()

    def __call__(self, offer: Offer) -> Outcome:
        if not offer.shared.version:
            tensors = offer.shared.tensors()
            version = str(checksum(tensors[name] for name in sorted(tensors)))
            offer.shared = offer.shared._replace(version=version)
        deadline, tries = time.monotonic() + max(_GIVE_UP, self._timeout), 0
        self._heart.syncing = True
        try:
            while True:
                try:
                    outcome = self._attempt(offer, deadline)
                    break
                except SyncError as error:
                    self._link, self._group, tries = None, "", tries + 1
                    newcomer = not self._met and tries == _TRIES_TO_JOIN
                    exiting = not threading.main_thread().is_alive()
                    if newcomer or exiting or time.monotonic() > deadline:
                        raise
                    cause = str(error).partition(" The cause:")[0]
                    logger.warning("fewsync: trying the sync again. %s", cause)
        finally:
            self._heart.syncing = False
        self.alive()
        if all(status.finished for status in outcome.statuses):
            self._heart.last_sign -= self._timeout
        return outcome

    def _attempt(self, offer: Offer, deadline: float) -> Outcome:
        """It changes `offer` only if this site is healed."""
        began, shared = time.perf_counter(), offer.shared
        checksums = [f"{zlib.crc32(str(value).encode()):x}" for value in self.settings.values()]
        own: dict[str, Any] = {
            "group": self._group,
            "version": shared.version,
            "progress": [shared.server.steps, shared.steps, offer.status.ticks > 0],
            "settings": " ".join(checksums),
            "request": uuid.uuid4().hex[:6],
        }
        quorum = self._quorum(own, deadline)
        token = f"{quorum.created.seconds}.{quorum.created.nanos}"
        everyone = {member.replica_id: member for member in quorum.participants}
        leader = leader_of({name: member.data for name, member in everyone.items()})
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
        if self._link is None or _labels(names) != self._link.names or len(groups) > 1:
            self._link = None  # Its connections close first.
            self._link = self._joined(names, everyone[leader].store_address, token)
            self._group = token
        link, version = self._link, everyone[leader].data["version"]
        behind = [i for i, name in enumerate(names) if everyone[name].data["version"] != version]
        waited = time.perf_counter() - began
        if behind:
            current = healed(link, shared, names.index(leader), behind)
            if link.rank in behind:
                _start_over(offer, current._replace(version=version), leader)

        tried = replace(offer, update=cloned(offer.update), residuals=cloned(offer.residuals))
        outcome = exchange(link, self._summation, tried)
        outcome.seconds = outcome.seconds[0] + waited, outcome.seconds[1]
        if any(status.ticks for status in outcome.statuses):
            outcome.shared = outcome.shared._replace(version=token)
        if names != self._met:
            logger.warning("fewsync: the sites are now %s.", ", ".join(names))
            self._met = names
        return outcome

    def _quorum(self, own: dict[str, Any], deadline: float) -> Any:
        said, began = False, time.monotonic()
        request = partial(self._client.quorum, self._name, store_address=self._store_address)
        request = partial(request, step=own["progress"][0], world_size=1, data=own)
        answer = None
        while time.monotonic() < deadline and threading.main_thread().is_alive():
            # A new lighthouse gives the first site a quorum alone, unless it has heard the others.
            if answer is None and time.monotonic() - self._heart.last_refused < 3 * _BEAT:
                time.sleep(_BEAT / 5)
            elif answer is None:  # In a thread, since the call hears no Ctrl-C.
                limit = timedelta(seconds=deadline - time.monotonic())
                answer = in_background(partial(request, timeout=limit), daemon=True)
            elif wait([answer], _BEAT).done:
                if answer.exception() is None:
                    return answer.result()
                answer, self._heart.last_refused = None, time.monotonic()
            if not said and time.monotonic() - began > min(PATIENCE, self._timeout):
                logger.warning(
                    "fewsync: waiting for a quorum from the lighthouse at %s.", self._url
                )
                said = True
        raise SyncError(f"The lighthouse at {self._url} has given no quorum.")

    def _joined(self, names: list[str], store: str, token: str) -> Link:
        labels = _labels(names)
        if len(names) == 1:
            return Link(None, self._silence, labels)
        group = ProcessGroupGloo(timedelta(seconds=self._silence))
        place = f"{store}/{token}", self._name, names.index(self._name), len(names)
        # gloo would try again several times, each for the whole timeout.
        joining = in_background(partial(group.configure, *place), daemon=True)
        try:
            joining.result(self._silence)
        except (RuntimeError, TimeoutError) as error:
            raise SyncError(
                f"Could not connect to all of {', '.join(labels)}. Sites must reach one another on "
                f"any port, through the interface in GLOO_SOCKET_IFNAME. The cause: {error!r}"
            ) from None
        return Link(group.parent, self._silence, labels)


def _labels(names: list[str]) -> list[str]:
    return [f"site {name}" for name in names]


def _start_over(offer: Offer, shared: Shared, leader: str) -> None:
    """Its update was measured from a model that the run has left behind."""
    if offer.status.counts:
        logger.warning(
            "fewsync: this site missed a sync, so it drops its round and takes the model of site "
            "%s. If it is slow, use sync_every='auto', or raise the lighthouse's join timeout.",
            leader,
        )
    offer.shared, offer.update, offer.moments = shared, {}, {}
    offer.status = offer.status._replace(
        round=shared.server.steps + 1, ticks=0, counts=False, failed=False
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
