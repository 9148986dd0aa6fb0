"""Runs Flower's SuperLink inside the server's process, and exchanges messages through it.

The `flower-superlink` program answers Flower's Control API on the same port as the sites, and
without authentication. Anyone who could reach that port could register a key, or run code on the
server. So the SuperLink is embedded here instead, behind a filter that admits only nodes' requests.
"""

import errno
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import uvicorn
from anyio.to_thread import current_default_thread_limiter
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import (
    HEARTBEAT_INTERVAL_INF,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
)
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStore
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import FederationManager
from flwr.superlink.main import create_app
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fewsync.core.errors import FewsyncError, InputError
from fewsync.deployment.credentials import CERTIFICATE, SERVER_KEY
from fewsync.deployment.messages import CHUNK_BYTES, Content
from fewsync.deployment.study import Study

_ADMITTED = {
    f"/v1/fleet/{route}"
    for route in (
        *("activate-node", "send-node-heartbeat", "pull-messages", "push-messages"),
        *("pull-object", "push-object", "confirm-message-received"),
    )
}
_MAX_REQUEST_BYTES = 2 * CHUNK_BYTES
"""Flower reads a whole request before it authenticates it, so a stranger's must be bounded."""
_FOR_EVER = 1e9
_POLL_SECONDS, _HELD_SECONDS, _SILENT_SECONDS, _REMINDER_SECONDS = 0.005, 10, 6, 60


class _State(InMemoryLinkState):
    """Flower's state of a SuperLink, in which nodes need not poll, and can come back at once."""

    def __init__(self, manager: FederationManager, store: ObjectStore) -> None:
        super().__init__(manager, store)
        self.heard_at: dict[int, float] = {}
        self._changed = threading.Condition(self.lock)
        self._pulls: dict[int, object] = {}
        """For each node, the one pull that may take its next request."""

    def get_message_ins(
        self, node_id: int, limit: int | None, *, run_id: int | None = None
    ) -> list[Message]:
        """Holds a node's pull for a while, and answers as soon as there is a request for it."""
        deadline, pull = time.monotonic() + _HELD_SECONDS, object()
        with self._changed:
            self._pulls[node_id] = pull
            while self._pulls.get(node_id) is pull:
                found = super().get_message_ins(node_id, limit, run_id=run_id)
                if found or not self._changed.wait(deadline - time.monotonic()):
                    return found
        return []

    def store_message_ins(self, message: Message) -> str | None:
        with self._changed:
            self._changed.notify_all()
            return super().store_message_ins(message)

    def release_pulls(self) -> None:
        with self._changed:
            self._pulls.clear()
            self._changed.notify_all()

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        with self.lock:
            self.deactivate_node(node_id)  # Flower would first wait a minute for its heartbeats.
            self.withdraw(node_id)
            self._pulls.pop(node_id, None)  # The process that made that pull is gone.
            self.heard_at[node_id] = time.monotonic()
            return super().activate_node(node_id, HEARTBEAT_INTERVAL_INF)

    def acknowledge_node_heartbeat(self, node_id: int, heartbeat_interval: float) -> bool:
        self.heard_at[node_id] = time.monotonic()
        return True

    def request_for(self, node: int) -> str | None:
        requests = self.message_ins_store.items()
        return next((key for key, each in requests if each.metadata.dst_node_id == node), None)

    def withdraw(self, node: int) -> None:
        """Deletes the request for `node`, and any reply to it."""
        if (request := self.request_for(node)) is not None:
            reply = self.message_ins_id_to_message_res_id.get(request, "")
            self.delete_messages({request})
            self.object_store.delete(request)
            self.object_store.delete(reply)


class SuperLink:
    """Sends requests to the sites, and waits for their replies."""

    def __init__(self, state: _State, keys: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._state, self._say = state, say
        owner = NOOP_FLWR_AID, NOOP_ACCOUNT_NAME
        self._nodes = {s: state.create_node(*owner, key.encode(), 0) for s, key in keys.items()}
        # The run has no app, because each site runs only the code that it already has.
        self._run = state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        task = state.get_tasks(run_ids=[self._run])[0].task_id
        state.claim_task(task)
        state.activate_task(task)
        state.task_token_store.clear()  # Without a token, the run never expires.
        TaskIdentity.run_id, TaskIdentity.task_id = self._run, task
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def ask(
        self, requests: Mapping[str, Content], patience: float = _FOR_EVER, needs_all: bool = True
    ) -> dict[str, Content]:
        """Returns the sites' replies, in the order of the `requests`.

        A site that connects again is sent its request again. Sites that are missing are named,
        and are given up once they alone are left and `patience` seconds have passed.
        Unless it `needs_all`, this returns at the first reply, and the other requests stay open.
        """
        replies: dict[str, Content] = {}
        began = said_at = time.monotonic()
        named: list[str] = []
        while True:
            for site in requests.keys() - replies.keys():
                if reply := self._advance(site, requests[site]):
                    replies[site] = reply
            waiting, now = [site for site in requests if site not in replies], time.monotonic()
            missing = [site for site in waiting if self._is_silent(site)]
            gives_up = missing == waiting and now - began > patience
            if not waiting or gives_up or (replies and not needs_all):
                return {site: replies[site] for site in requests if site in replies}
            if (missing and missing != named) or now - said_at > _REMINDER_SECONDS:
                why = "not connected" if missing else "still working"
                self._say(f"Waiting for {', '.join(missing or waiting)} ({why}).")
                said_at = now
            named = missing
            time.sleep(_POLL_SECONDS)

    def _is_silent(self, site: str) -> bool:
        heard_at = self._state.heard_at.get(self._nodes[site])
        return heard_at is None or time.monotonic() - heard_at > _SILENT_SECONDS

    def _advance(self, site: str, request: Content) -> Content | None:
        """Sends `request` if the site has none, and returns the reply once all of it is here."""
        state, store, node = self._state, self._state.object_store, self._nodes[site]
        with state.lock:
            if (sent := state.request_for(node)) is None:
                if node in state.heard_at:
                    self._send(Message(request.to_record(), node, "query", ttl=_FOR_EVER))
                return None
            if (reply := state.message_ins_id_to_message_res_id.get(sent)) is None:
                return None
            parts = iterate_object_tree(store.get_object_tree(reply))
            objects = {part.object_id: store.get(part.object_id) or b"" for part in parts}
            if not all(objects.values()):
                return None
            state.withdraw(node)
        try:
            message = inflate_object_from_contents(reply, objects)
            assert isinstance(message, Message)
            return Content.from_record(message.content)
        except Exception as error:
            raise FewsyncError(f"The reply of {site} cannot be read: {error!r}") from error

    def _send(self, message: Message) -> None:
        store = self._state.object_store
        with no_object_id_recompute():
            vars(message.metadata)["_message_id"] = message.object_id
            objects = get_all_nested_objects(message)
            for key in store.preregister(self._run, get_object_tree(message)):
                store.put(key, objects[key].deflate())
        self._state.store_message_ins(remove_content_from_message(message))


def _for_nodes_only(app: ASGIApp, nodes: int) -> ASGIApp:
    async def filtered(scope: Scope, receive: Receive, send: Send) -> None:
        current_default_thread_limiter().total_tokens = (
            40 + 2 * nodes
        )  # A held pull takes a thread.
        headers = dict(scope["headers"])
        length = headers.get(b"content-length", b"")
        is_bounded = length.isdigit() and int(length) <= _MAX_REQUEST_BYTES
        is_bounded &= b"transfer-encoding" not in headers
        is_admitted = scope["method"] == "POST" and scope["path"] in _ADMITTED and is_bounded
        await (app if is_admitted else Response(status_code=403))(scope, receive, send)

    return filtered


@contextmanager
def superlink(
    study: Study, address: tuple[str, int], say: Callable[[str], None]
) -> Iterator[SuperLink]:
    """Listens on `address` with TLS, for the sites whose public keys the study lists."""
    for name in ("flwr", "uvicorn.error"):  # They would log every stranger's request.
        logging.getLogger(name).disabled = True
    app = create_app()
    factory = app.state.linkstate_factory
    state = _State(factory.federation_manager, factory.objectstore_factory.store())
    factory.state_instance, app.state.enable_supernode_auth = state, True
    link = SuperLink(state, study.public_keys, say)
    config = uvicorn.Config(
        _for_nodes_only(app, len(study.public_keys)),
        ssl_certfile=study.folder / CERTIFICATE,
        ssl_keyfile=study.folder / SERVER_KEY,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"{SERVER_KEY} or {CERTIFICATE} in {study.folder} is missing or damaged: {error}"
        ) from error
    server = uvicorn.Server(config)
    with _listening(*address) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield link
        finally:
            server.should_exit = True
            state.release_pulls()
            thread.join(5)


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        advice = (
            "Stop the program that is using it, which may be this study's server."
            if error.errno == errno.EADDRINUSE
            else "If that address is not this machine's own, add --listen with its own HOST:PORT."
        )
        raise InputError(f"Cannot listen on port {port} of {host}: {error}. {advice}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
