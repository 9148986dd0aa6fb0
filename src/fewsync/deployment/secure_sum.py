"""Secure sums for a fixed set of sites, by the pairwise masks of Bonawitz et al. (2017).

Each pair of sites i < j derives a key kᵢⱼ that the server does not know. Site i then sends

    yᵢ = fixed(xᵢ) + Σ_{j > i} stream(kᵢⱼ) − Σ_{j < i} stream(kⱼᵢ)    (mod 2⁶⁴)

Each yᵢ alone is uniformly random, but the streams cancel in Σᵢ yᵢ. There is no way to take a sum
without one of the sites, since that sum beside the full one would reveal the site's values.
"""

import math
import secrets
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fewsync.core.errors import FewsyncError

Words = NDArray[np.int64]
"""Fixed-point numbers. NumPy's arithmetic on them wraps around, which makes it modulo 2⁶⁴."""

_CHUNK = 1 << 14
"""This many words are masked at a time, so that they stay in the cache for all the streams."""


def to_fixed(values: NDArray[np.floating], bound: float, sites: int) -> Words:
    """Converts `values` to fixed point, with as many digits as a sum over `sites` leaves room for.

    Raises `OverflowError` if a value is not within ±`bound`, since the sum could then wrap around.
    """
    if not np.abs(values).max(initial=0) <= bound:
        raise OverflowError(f"a value is not within ±{bound:g}")
    scaled = np.multiply(values.ravel(), _scale(bound, sites), dtype=np.float64)
    words: Words = np.rint(scaled, out=scaled).astype(np.int64)
    return words


def from_fixed(total: Words, bound: float, sites: int) -> NDArray[np.float64]:
    return total / _scale(bound, sites)


def _scale(bound: float, sites: int) -> float:
    return 2.0 ** (62 - math.ceil(math.log2(bound * sites)))


def fingerprint(keys: Sequence[bytes]) -> str:
    """Returns 128 bits of a hash of the sites' public keys, in a form that people can read out."""
    digest = hashes.Hash(hashes.SHA256())
    digest.update(b"".join(keys))
    return digest.finalize()[:16].hex(" ", 2)


class Masks:
    """One site's masks, from the time that it greets the server until it next does so.

    No mask is used twice. Each message takes the next nonce, and the pairs' keys depend on `salt`,
    which is drawn here. So this holds after a restart too, even from a copy of the site's folder.
    """

    def __init__(self, key: X25519PrivateKey) -> None:
        self._key, self._messages = key, 0
        self.public_key, self.salt = key.public_key().public_bytes_raw(), secrets.token_bytes(32)
        self._pairs: list[tuple[bytes, np.ufunc]] = []

    def agree(self, keys: Sequence[bytes], salts: Sequence[bytes], own: int) -> None:
        """Derives a key with each other site, given all the sites' keys and salts in one order."""
        if (keys[own], salts[own]) != (self.public_key, self.salt) or len(set(keys)) < len(keys):
            raise FewsyncError("The server's list of keys repeats a key, or lacks this site's.")
        self._pairs = []
        for other, key in enumerate(keys):
            if other != own:
                secret = self._key.exchange(X25519PublicKey.from_public_bytes(key))
                kdf = HKDF(hashes.SHA256(), 32, b"".join(salts), b"fewsync mask" + b"".join(keys))
                self._pairs.append((kdf.derive(secret), np.add if other > own else np.subtract))

    def masked(self, parts: Iterable[Words]) -> Words:
        """Joins `parts` and masks them. A last word of zero lets the server check the sum."""
        if not self._pairs:
            raise FewsyncError("The server asked for masked values before it sent the sites' keys.")
        words = np.concatenate([*parts, np.zeros(1, np.int64)])
        self._messages += 1
        nonce = bytes(8) + self._messages.to_bytes(8, "little")  # The block counter comes first.
        streams = [(Cipher(ChaCha20(k, nonce), None).encryptor(), op) for k, op in self._pairs]
        zeros = memoryview(bytes(8 * _CHUNK))
        for chunk in np.split(words, range(_CHUNK, len(words), _CHUNK)):
            for stream, op in streams:
                op(chunk, np.frombuffer(stream.update(zeros[: chunk.nbytes]), "<i8"), out=chunk)
        return words


def unmasked(messages: Sequence[Words]) -> Words:
    """Returns the sum of the sites' values, given one masked message from every site."""
    total = messages[0].copy()
    for words in messages[1:]:
        total += words
    if total[-1]:
        raise FewsyncError("The sites' masks do not cancel, so their sum cannot be used.")
    return total[:-1]
