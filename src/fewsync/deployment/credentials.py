"""Makes a study's TLS certificate, and the keys by which its server knows the sites."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

CERTIFICATE, SERVER_KEY, SITE_KEY = "server.crt", "server.key", "site.key"
_VALIDITY = timedelta(days=5 * 365)


def _write_key(path: Path, key: PrivateKeyTypes) -> None:
    """Writes a private key to a new file, which only its owner can read."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.touch(0o600, exist_ok=False)
    path.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))


def new_site_key(folder: Path) -> str:
    """Writes a key of the kind that Flower authenticates nodes by, and returns its public part."""
    key = ec.generate_private_key(ec.SECP384R1())
    _write_key(folder / SITE_KEY, key)
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(*form).decode()


def new_certificate(folder: Path, host: str) -> bytes:
    """Writes the server's key, and returns a self-signed certificate for `host`.

    Each site trusts this one certificate and no authority, so nobody can issue another.
    """
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    _write_key(folder / SERVER_KEY, key)
    try:
        address: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        address = x509.DNSName(host)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fewsync study")])
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # A site's clock may be behind.
        .not_valid_after(now + _VALIDITY)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(usage, critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM)
