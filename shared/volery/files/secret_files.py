"""Recognises the files that commonly hold secrets, which `--send` leaves behind unless named."""

import contextlib
import os

from volery import limits
from volery.files.ignore import IgnoreFile
from volery.files.packing import Found
from volery.transport.home import AGENT_CREDENTIAL, CLIENT_CREDENTIAL, SERVICE_CREDENTIAL

_BY_NAME = IgnoreFile(
    b"""
    .env .env.* !.env.example !.env.sample !.env.template !.env.dist .envrc
    .netrc .pgpass .pypirc .npmrc .git-credentials .s3cfg .vault-token kaggle.json
    .ssh .gnupg .aws .azure .kube **/.docker/config.json **/.config/gcloud **/huggingface/token
    id_rsa id_dsa id_ecdsa id_ed25519 *.p12 *.pfx
    """.split()
)
_CREDENTIALS = (AGENT_CREDENTIAL, CLIENT_CREDENTIAL, SERVICE_CREDENTIAL)


def is_secret(found: Found) -> bool:
    entry = found.entry
    if _BY_NAME.ignores(os.fsencode(entry.path), entry.kind == "folder"):
        return True
    # These names are also those of harmless files, such as certificates, so the content decides.
    name = os.path.basename(entry.path)
    if name in _CREDENTIALS:
        return _contains(found, b'"password"')
    return name.endswith((".pem", ".key", "credentials.json")) and _contains(found, b"PRIVATE KEY")


def _contains(found: Found, text: bytes) -> bool:
    if 0 < found.entry.size <= limits.CREDENTIAL_BYTES:
        with contextlib.suppress(OSError), open(found.source, "rb") as file:
            return text in file.read()
    return False
