"""The keys that a driver gives to the workers of one attempt. They are never stored under the prefix."""

import datetime
from dataclasses import dataclass, field

from infra.signing import signing_key


@dataclass(frozen=True)
class Credentials:
    signing_key: bytes = field(repr=False)  # The user's key, with which a worker signs the code that it stores.
    certificate: bytes | None = field(repr=False)  # For a gang: a certificate and its private key, as PEM.


def credentials_for(hosts: int) -> Credentials:
    return Credentials(signing_key(), new_certificate() if hosts > 1 else None)


def new_certificate() -> bytes:
    """Make a certificate that is its own authority. All ranks hold it, and accept no other."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Stepstone gang")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # The clocks of the hosts may differ.
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(
            x509.SubjectAlternativeName([x509.UniformResourceIdentifier("stepstone://gang/")]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private
