"""The secret that a run's sites share, and the three things that they sign with it.

1. What a site tells the lighthouse, so that a stranger is never counted among the sites.
2. The addresses that sites exchange, so that a stranger cannot have them connect through it.
3. A fresh challenge on every new connection, before any weights are sent on it.

Nothing here encrypts the link.
"""

import hashlib
import hmac
import ipaddress
import json
import os
import secrets
import socket
from typing import Any

import torch
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from fewsync.core.errors import InputError
from fewsync.core.transport import SyncError, Transport

_SIGNATURE_BYTES = 32


class Secret:
    """Signs messages with HMAC-SHA256, under a key that is derived from `text`."""

    def __init__(self, text: str) -> None:
        self.is_set = bool(text)
        # Anyone may see a signature, so each guess at the secret is made slow.
        self._key = hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"fewsync", 100_000)

    @classmethod
    def for_lighthouse(cls, host: str) -> "Secret":
        """Reads `FEWSYNC_SECRET`, which is required unless `host` is on loopback."""
        text = os.environ.get("FEWSYNC_SECRET", "").strip()
        if not text and not _is_loopback(host):
            raise InputError(
                f"Anyone who can reach the lighthouse at {host} could read or replace the model. "
                "Set the environment variable FEWSYNC_SECRET to the same secret at every site. To "
                'make one, run: python -c "import secrets; print(secrets.token_hex())"'
            )
        return cls(text)

    def sign(self, purpose: str, *parts: Any) -> bytes:
        """Signs some JSON values. A signature for one `purpose` is not valid for another."""
        return hmac.digest(self._key, json.dumps([purpose, *parts]).encode(), "sha256")

    def digest(self, value: Any) -> str:
        """Returns a keyed hash of `value`, which sites can compare without revealing the value."""
        return self.sign("digest", str(value)).hex()[:8]

    def prove(self, transport: Transport, context: str) -> None:
        """Has every site sign all sites' fresh challenges. A failure raises a `SyncError`."""

        def gathered(own: bytes) -> list[bytes]:
            """Messages have a fixed size, since no site is trusted yet."""
            rows = transport.gather_tensor(torch.frombuffer(bytearray(own), dtype=torch.uint8))
            return [row.numpy().tobytes() for row in rows]

        challenges = [each.hex() for each in gathered(secrets.token_bytes(32))]
        expected = [self.sign("challenge", context, name, challenges) for name in transport.names]
        answers = gathered(expected[transport.rank])
        for name, answer, right in zip(transport.names, answers, expected, strict=True):
            if not hmac.compare_digest(answer, right):
                raise SyncError(f"{name} could not prove that it knows FEWSYNC_SECRET.")


class SignedStore(Store):
    """A key-value store that signs and verifies the addresses that gloo exchanges for one group."""

    def __init__(self, store: Store, group: str, secret: Secret) -> None:
        super().__init__()
        self._store, self._group, self._secret = PrefixStore(group, store), group, secret

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, self._signature(key, value) + value)

    def get(self, key: str) -> bytes:
        signed = self._store.get(key)
        signature, value = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(key, value)):
            raise SyncError("A site's address was not signed with FEWSYNC_SECRET.")
        return value

    def wait(self, *arguments: Any) -> None:
        self._store.wait(*arguments)

    def _signature(self, key: str, value: bytes) -> bytes:
        return self._secret.sign("address", self._group, key, value.hex())


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except OSError:
        return False
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses)
