"""A key file: one private key and its self-signed certificate, which every bridge shares."""

import datetime
import os
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from framelane.errors import Error

# With spaces, so that it is no host's name and no public authority certifies it.
COMMON_NAME = "framelane bridge key"
_SUBJECT = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, COMMON_NAME)])
_MAX_FILE_BYTES = 1 << 16
_MESSAGES = [
    "query",
    "reply",
    "declare_queryable",
    "liveliness_token",
    "liveliness_query",
    "declare_liveliness_subscriber",
]


def make_key_file(path: Path) -> None:
    private = ec.generate_private_key(ec.SECP256R1())
    certificate = x509.CertificateBuilder(
        issuer_name=_SUBJECT,
        subject_name=_SUBJECT,
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        # Valid at any time, since a machine without a clock battery starts in 1970.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    pem = serialization.Encoding.PEM
    content = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ) + certificate.sign(private, hashes.SHA256()).public_bytes(pem)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Error(f"{path} exists, and is left as it is. Choose another name.") from None
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise


class Key:
    """A key file that has been read. It must outlive the sessions that use its settings."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        try:
            certificate = x509.load_pem_x509_certificate(content)
            public = serialization.load_pem_private_key(content, None).public_key()
            is_key_file = certificate.subject == _SUBJECT and certificate.public_key() == public
        except (ValueError, TypeError, UnsupportedAlgorithm):
            is_key_file = False
        if not is_key_file:
            raise Error(f"{path} is not a key file. Make one with: framelane bridge keygen FILE")
        self.certificate = certificate.public_bytes(serialization.Encoding.DER)
        # Zenoh logs a key that is given as text, and reads a file again for each connection. So
        # it gets a file that cannot change, and that goes with this process.
        self._copy = open(os.memfd_create("framelane-key"), "wb", buffering=0)  # noqa: SIM115
        self._copy.write(content)

    def settings(self) -> dict[str, object]:
        """For a Zenoh configuration."""
        path = f"/proc/self/fd/{self._copy.fileno()}"
        return {
            "transport/link/tls": {
                "enable_mtls": True,
                "root_ca_certificate": path,
                "listen_private_key": path,
                "listen_certificate": path,
                "connect_private_key": path,
                "connect_certificate": path,
                "verify_name_on_connect": False,  # The key names no machine.
            },
            # When it connects, Zenoh also trusts the public authorities. Without this, the owner
            # of any web site's certificate could pose as the listener.
            "access_control": {
                "enabled": True,
                "default_permission": "deny",
                "subjects": [{"id": "key", "cert_common_names": [COMMON_NAME]}],
                "rules": [
                    {
                        "id": "lanes",
                        "permission": "allow",
                        "flows": ["ingress", "egress"],
                        "messages": _MESSAGES,
                        "key_exprs": ["**"],
                    }
                ],
                "policies": [{"subjects": ["key"], "rules": ["lanes"]}],
            },
        }
