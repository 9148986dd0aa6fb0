"""Connects a site to the SuperLink as one of Flower's SuperNodes, inside the site's own process.

The `flower-supernode` program runs whatever app the server sends, since its `--trusted-entities`
needs a licensed SuperLink. It also starts a new Python for each message, and polls every 3 s. So
this module uses the SuperNode's client and its authentication, and never fetches an app.
"""

import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
    push_objects,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fewsync.core.errors import InputError
from fewsync.deployment.credentials import CERTIFICATE, SITE_KEY
from fewsync.deployment.messages import Content
from fewsync.deployment.study import Study

_HEARTBEAT_SECONDS = 2
_TIMEOUT_SECONDS = 120
"""This is how long a chunk of a message may stall, on a slow link."""


class Disconnected(Exception):
    """Raised when the server cannot be reached, or has been started again."""


class SuperNode:
    """One connection to the server, over which a site receives requests and replies to them."""

    def __init__(self, client: FleetHttpClient, node: Node) -> None:
        self._client, self._node = client, node

    def answer_next(self, answer: Callable[[Content], Content]) -> None:
        """Waits for the server's next request, and replies with what `answer` returns."""
        with _as_disconnection():
            request = self._receive()
        reply = Message(answer(Content.from_record(request.content)).to_record(), reply_to=request)
        with _as_disconnection():
            self._send(reply)

    def _receive(self) -> Message:
        client, node = self._client, self._node
        while not (pulled := client.PullMessages(PullMessagesRequest(node=node))).messages_list:
            time.sleep(0.1)  # The server has already held the pull for as long as it could.
        run, tree = pulled.messages_list[0].metadata.run_id, pulled.message_object_trees[0]
        message = pull_and_inflate_object_from_tree(
            tree,
            calls.make_pull_object_fn_protobuf(client.PullObject, node, run),
            calls.make_confirm_message_received_fn_protobuf(
                client.ConfirmMessageReceived, node, run
            ),
            return_type=Message,
        )
        vars(message.metadata)["_message_id"] = tree.object_id
        return message

    def _send(self, message: Message) -> None:
        client, node = self._client, self._node
        with no_object_id_recompute():
            vars(message.metadata)["_message_id"] = message.object_id
            announced = PushMessagesRequest(
                node=node,
                messages_list=[message_to_proto(remove_content_from_message(message))],
                message_object_trees=[get_object_tree(message)],
            )
            wanted = client.PushMessages(announced)
            push = calls.make_push_object_fn_protobuf(
                client.PushObject, node, message.metadata.run_id, wanted.session_id
            )
            objects = get_all_nested_objects(message)
            push_objects(objects, push, object_ids_to_push=set(wanted.objects_to_push))

    def beat(self, stop: threading.Event) -> None:
        """Tells the server that this site is alive, until `stop` is set."""
        beat = SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        while not stop.wait(_HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, RuntimeError):  # The client may just have been closed.
                self._client.SendNodeHeartbeat(beat)


@contextmanager
def _as_disconnection() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, ssl.SSLError, ObjectPullError, ObjectPushError) as error:
        raise Disconnected(str(error)) from error


class Credentials:
    """A site's key, and the one certificate that it trusts."""

    def __init__(self, study: Study) -> None:
        self._address, folder = study.address, study.folder
        self._tls, path = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), folder / CERTIFICATE
        try:
            self._tls.load_verify_locations(path)
            key = load_pem_private_key((path := folder / SITE_KEY).read_bytes(), None)
            if not isinstance(key, EllipticCurvePrivateKey):
                raise ValueError("it is not a key of a site")
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is missing or damaged, and a site cannot join without it. Copy it again "
                "from the folder that `fewsync deploy` wrote."
            ) from error
        self._key = key

    @contextmanager
    def connected(self) -> Iterator[SuperNode]:
        """Connects to the server. Raises `InputError` if either side does not accept the other."""
        logging.getLogger("flwr").disabled = True
        signs, stop = NodeAuthHttpInterceptor(self._key, self._key.public_key()), threading.Event()
        with FleetHttpClient(
            f"https://{self._address}",
            interceptors=[signs],
            verify=self._tls,
            timeout=_TIMEOUT_SECONDS,
        ) as client:
            with _as_disconnection():
                node = SuperNode(client, self._activate(client))
            threading.Thread(target=node.beat, args=(stop,), daemon=True).start()
            try:
                yield node
            finally:
                stop.set()

    def _activate(self, client: FleetHttpClient) -> Node:
        request = ActivateNodeRequest(
            public_key=public_key_to_bytes(self._key.public_key()),
            heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
        )
        server = f"The server at {self._address}"
        try:
            return Node(node_id=client.ActivateNode(request).node_id)
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.PRECONDITION_FAILED:
                why = f"it does not know the key in {SITE_KEY}, which may be of another study"
            elif error.response.status_code == httpx.codes.UNAUTHORIZED:
                why = "this machine's clock is over 5 s ahead of the server's, or 5 minutes behind"
            else:
                raise
            raise InputError(f"{server} turned this site away: {why}.") from error
        except httpx.ConnectError as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, ssl.SSLCertVerificationError):
                cause = cause.__cause__ or cause.__context__
            if not isinstance(cause, ssl.SSLCertVerificationError):
                raise
            raise InputError(
                f"{server} does not have this study's certificate ({cause.verify_message}), so "
                "nothing was sent. It may serve another study, or a proxy may be intercepting TLS."
            ) from error
