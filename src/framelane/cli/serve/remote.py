"""The checks of the options for remote callers, made before a model takes its time to load."""

import codecs
import importlib
import os
import re
from pathlib import Path

import typer

from framelane.errors import Error
from framelane.serving.kserve.access import Access, Endpoint, Tls

_TOKEN_VARIABLE = "FRAMELANE_TOKEN"
_TOKEN = re.compile(rb"[!-~]{16,1024}")


def check_access(
    certificate: Path | None, key: Path | None, token_file: Path | None, *, insecure: bool
) -> Access:
    if key and not certificate:
        raise typer.BadParameter("it needs --tls-cert", param_hint="--tls-key")
    tls = Tls(certificate, key or certificate) if certificate else None
    try:
        if tls:
            tls.context()
    except OSError as error:
        raise Error(
            "--tls-cert and --tls-key must be a certificate and its key, as PEM files with no "
            f"password: {error.strerror}"
        ) from None
    return Access(tls, _read_token(token_file), insecure)


def check_endpoint(text: str, option: str, access: Access) -> Endpoint:
    try:
        endpoint = Endpoint.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
    if not access.allows(endpoint):
        raise typer.BadParameter(
            f"{endpoint} is not loopback, so it needs --tls-cert, --tls-key and a token "
            f"(--token-file or {_TOKEN_VARIABLE}), or else --insecure",
            param_hint=option,
        )
    return endpoint


def check_extra() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It logs what it raises, and every bad peer.
    try:
        importlib.import_module("framelane.serving.kserve.listeners")
    except (ImportError, RuntimeError) as error:  # tritonclient raises the second.
        raise Error(
            '--grpc and --http need the kserve extra: pip install "framelane[kserve]"'
        ) from error


def _read_token(path: Path | None) -> bytes | None:
    if path is not None:
        try:
            with path.open("rb") as file:
                data = file.read(4096)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
    elif _TOKEN_VARIABLE in os.environ:
        data = os.fsencode(os.environ[_TOKEN_VARIABLE])
    else:
        return None
    if not _TOKEN.fullmatch(token := data.removeprefix(codecs.BOM_UTF8).strip()):
        raise Error(
            f"the token in {path or _TOKEN_VARIABLE} must be one word of 16 to 1024 ASCII "
            "characters. Make one with: openssl rand -hex 32"
        )
    return token
