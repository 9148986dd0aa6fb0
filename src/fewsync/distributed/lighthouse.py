"""Asks torchft's lighthouse who takes part in each sync. Only a site's first rank does this.

The lighthouse answers with a quorum, which is the list of live sites. From their reports, each site
works out the same `Plan`: which sites belong to the run, and which of those have to catch up.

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
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch.distributed as dist

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.ranks import PATIENCE
from fewsync.core.transport import SyncError, Transport
from fewsync.distributed.overlap import in_background
from fewsync.distributed.quorum import Report, leader_of, members_of, verified
from fewsync.distributed.secret import Secret
from fewsync.distributed.sync import SyncRequest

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


class Plan(NamedTuple):
    """One try at a sync. `leader`, `own` and `behind` are places in `sites`."""

    sites: list[str]
    """Each site's name, followed by a slash and a random word that changes when it restarts."""
    own: int
    leader: int
    behind: list[int]
    token: str
    """The name of this quorum."""
    quorum: int
    group: str
    """The quorum at which the sites connected. If it is `token`, they have yet to connect."""
    store: str
    """The leader's store, and below it the leader's `GlobalState` apart from the server."""
    version: str
    steps: int
    history: Sequence[Any]


class _NotYet(Exception):
    """Signals that this site must not sync with the current quorum.

    The site keeps asking for a new quorum, and raises `error` if none suits it within `seconds`.
    """

    def __init__(self, error: FewsyncError, seconds: float) -> None:
        self.error, self.deadline = error, time.monotonic() + seconds


class _Heartbeat:
    """Tells the lighthouse that a site is stepping or syncing, so that a hung site is left out.

    A site also counts as hung if its first rank has long been waiting for another of its `ranks`.
    """

    def __init__(self, client: Any, name: str, timeout: float, ranks: Transport) -> None:
        self._client, self._name, self._timeout, self._ranks = client, name, timeout, ranks
        self.last_active, self.syncing, self._stopped = time.monotonic(), False, threading.Event()
        self.last_refused = -math.inf
        self._thread = threading.Thread(target=self._beat, name="fewsync-heart", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            active = self._ranks.waiting_since if self.syncing else self.last_active
            if time.monotonic() - active < self._timeout:
                try:
                    self._client.heartbeat(self._name, timedelta(seconds=2))
                except TimeoutError:
                    continue
                except RuntimeError:  # The client connects again by itself.
                    self.last_refused = time.monotonic()

    def note_step(self) -> None:
        self.last_active = time.monotonic()

    def pause(self) -> None:
        """Stops beating until the next step or sync, so that no site waits for this one."""
        self.last_active = -math.inf

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()


class Lighthouse:
    """Makes a `Plan` for each try at a sync. `ElasticSync` describes most of the arguments.

    Args:
        ranks: This is the transport on which the site's ranks wait for one another in a sync.
    """

    def __init__(
        self,
        address: str,
        name: str | None,
        timeout: float,
        secret: Secret,
        settings: Mapping[str, Any],
        tensors: Mapping[str, str],
        ranks: Transport,
    ) -> None:
        self._timeout, self._try_timeout, self._secret = timeout, timeout / 2, secret
        self._settings, self._tensors = settings, tensors
        self._url, host, port = parsed(address)
        try:
            self._client = LighthouseClient(self._url, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise SyncError(
                f"No lighthouse answers at {address}. Start one with: torchft_lighthouse "
                f"--min_replicas 1 --bind {address}. The cause: {error}"
            ) from None
        self._store, own = _store_towards(host, port)
        self._store.set("tensors", " ".join(map(secret.digest, tensors.values())))
        self._store_address = f"{own}:{self._store.port}"
        self._name = f"{name or own}/{uuid.uuid4().hex[:6]}"
        self.heartbeat = _Heartbeat(self._client, self._name, timeout, ranks)
        self.heartbeat.pause()
        weakref.finalize(self, self.heartbeat.stop)
        self._connected: Plan | None = None
        self._last_sites: list[str] = []
        self._last_quorum: int | None = None
        self._had_company = self._missed_a_quorum = False

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Surrounds all the tries at one sync."""
        self._deadline, self._tries = time.monotonic() + max(_GIVE_UP, self._timeout), 0
        self._objection: _NotYet | None = None
        self.heartbeat.syncing = True
        try:
            yield
        finally:
            self.heartbeat.syncing = False
            self.heartbeat.pause()

    def plan(
        self, request: SyncRequest, first_batch: int | None, is_connected: bool, failure: str | None
    ) -> Plan:
        """Waits for a quorum that this site may sync with, or raises an error if it gives up.

        `failure` says why the last try at this sync failed, if there was one.
        """
        while True:
            if failure is not None:
                self._note_failure(failure)
            if failure is not None or not is_connected:
                self._connected, failure = None, None
            try:
                self._connected = self._planned(self._report(request, first_batch))
                return self._connected
            except _NotYet as raised:
                if self._objection is None:
                    logger.warning("fewsync: waiting for other sites of this run.")
                    self._objection = raised.with_traceback(None)
                if time.monotonic() > self._objection.deadline:
                    raise self._objection.error from None
                time.sleep(_BEAT_SECONDS / 5)  # It keeps asking, or the others would wait for it.
            except SyncError as error:
                failure = str(error)

    def note_success(self, plan: Plan) -> None:
        if len(plan.sites) > 1:
            self._had_company, self._missed_a_quorum = True, False
        if plan.sites != self._last_sites:
            logger.warning("fewsync: the sites are now %s.", ", ".join(plan.sites))
            self._last_sites = plan.sites

    def _note_failure(self, failure: str) -> None:
        self._tries += 1
        newcomer = not self._last_sites and self._tries == _TRIES_TO_JOIN
        exiting = not threading.main_thread().is_alive()
        if newcomer or exiting or time.monotonic() > self._deadline:
            raise SyncError(failure)
        logger.warning("fewsync: trying the sync again. %s", failure.partition(" The cause:")[0])

    def _planned(self, own: Report) -> Plan:
        quorum = self._quorum(own, self._deadline)
        token = f"{quorum.created.seconds}.{quorum.created.nanos:09}"
        sites, strangers = verified(quorum.participants, self._secret)
        if self._name not in sites or sites[self._name].request != own.request:
            raise SyncError("The lighthouse answered an earlier request.")
        last = own.history.quorum if self._last_quorum is None else self._last_quorum
        self._missed_a_quorum |= quorum.quorum_id > last + 1
        self._last_quorum = quorum.quorum_id

        leader = leader_of(sites)
        names, leading = members_of(sites, leader), sites[leader]
        if self._name not in names:
            raise InputError(self._why_left_out(own, leading))
        self._check_company([sites[name] for name in names], strangers)

        is_same = self._connected is not None and self._connected.sites == names
        is_connected = is_same and all(sites[name].group == own.group for name in names)
        return Plan(
            sites=names,
            own=names.index(self._name),
            leader=names.index(leader),
            behind=[i for i, name in enumerate(names) if sites[name].version != leading.version],
            token=token,
            quorum=quorum.quorum_id,
            group=own.group if is_connected else token,
            store=leading.store,
            version=leading.version,
            steps=leading.steps,
            history=leading.history,
        )

    def _report(self, request: SyncRequest, first_batch: int | None) -> Report:
        state = request.global_state
        return Report(
            history=state.history,
            steps=state.steps,
            version=state.version,
            settings=" ".join(map(self._secret.digest, self._settings.values())),
            store=self._store_address,
            group=self._connected.group if self._connected else "",
            is_running=bool(self._last_sites),
            had_company=self._had_company,
            has_work=request.header.calls > 0,
            batches="" if first_batch is None else self._secret.digest(first_batch),
            request=uuid.uuid4().hex[:6],
        )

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
        for (name, value), ours, theirs in zip(self._settings.items(), *digests, strict=False):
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
        theirs = store_at(store, self._try_timeout).get("tensors").decode().split()
        for (name, described), digest in zip(self._tensors.items(), [*theirs, ""], strict=False):
            if self._secret.digest(described) != digest:
                return name, described
        return "the number of the model's tensors", len(self._tensors)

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
                and time.monotonic() - self.heartbeat.last_refused < 3 * _BEAT_SECONDS
            ):
                time.sleep(_BEAT_SECONDS / 5)
            elif answer is None:  # Ask in a thread, since the call ignores Ctrl-C.
                limit = timedelta(seconds=deadline - time.monotonic())
                answer = in_background(partial(ask, timeout=limit), daemon=True)
            elif wait([answer], _BEAT_SECONDS).done:
                if answer.exception() is None:
                    return answer.result()
                answer, self.heartbeat.last_refused = None, time.monotonic()
            if not said and time.monotonic() - began > min(PATIENCE, self._timeout):
                logger.warning(
                    "fewsync: waiting for a quorum from the lighthouse at %s.", self._url
                )
                said = True
        raise SyncError(f"The lighthouse at {self._url} has given no quorum.")


def store_at(address: str, timeout: float) -> Any:
    host, _, port = address.rpartition(":")
    limit = timedelta(seconds=timeout)
    return dist.TCPStore(host, int(port), timeout=limit, wait_for_workers=False)  # type: ignore[attr-defined]


def parsed(address: str) -> tuple[str, str, int]:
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
