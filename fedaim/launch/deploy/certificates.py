"""A federation's own certificate authority and keys."""

import ipaddress
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_pem_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedaim.errors import FedaimError

VALID_FOR, AUTHORITY_VALID_FOR, WARN_WITHIN = (timedelta(days=days) for days in (730, 20 * 365, 90))


def site_keys() -> tuple[bytes, bytes]:
    """The private key as a SuperNode stores it, and the public key as the SuperLink registers it."""
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return private, public_bytes(key)


def public_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def new_authority() -> tuple[bytes, ec.EllipticCurvePrivateKey]:
    """Its certificate, which every party trusts, and its key, which only signs the server's certificates."""
    key = ec.generate_private_key(ec.SECP384R1())
    unused = dict.fromkeys(("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"), False)
    unused |= {"encipher_only": False, "decipher_only": False}
    certificate = (
        _certificate("fedaim authority", key, AUTHORITY_VALID_FOR)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(digital_signature=True, key_cert_sign=True, crl_sign=True, **unused), True)
    )
    return certificate.sign(key, hashes.SHA384()).public_bytes(Encoding.PEM), key


def server_certificate(host: str, authority_key: ec.EllipticCurvePrivateKey) -> tuple[bytes, bytes]:
    """The certificate and its new key."""
    key = ec.generate_private_key(ec.SECP384R1())
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    certificate = (
        _certificate("fedaim server", key, VALID_FOR)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
    )
    return certificate.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM), private_bytes(key)


def read_authority_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(OSError, ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_pem_private_key(path.read_bytes(), None), ec.EllipticCurvePrivateKey):
            return key
    raise FedaimError(f"{path}: cannot be read as the authority's key. Restore it from a copy.")


def read_public_key(path: Path) -> bytes:
    """As the SuperLink registers it, whatever line endings it came with."""
    with suppress(OSError, ValueError, UnsupportedAlgorithm), path.open("rb") as file:
        key = load_pem_public_key(file.read(10_000))
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1):
            return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    raise FedaimError(f"{path}: cannot be read as a site's public key. Name the public.pem from `fedaim keygen`.")


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise FedaimError(f"{path}: is missing or damaged. Copy the kit again.") from None


def expiry_warning(expires: datetime) -> str | None:
    left = expires - datetime.now(UTC)
    if left > WARN_WITHIN:
        return None
    when = f"expires in {left.days} days" if left > timedelta(0) else "has expired"
    return f"The server's certificate {when}, on {expires:%Y-%m-%d}. The organiser renews it with `fedaim renew`."


def private_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _certificate(subject: str, key: ec.EllipticCurvePrivateKey, life: timedelta) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedaim authority")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
