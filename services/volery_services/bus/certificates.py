"""The certificate that the servers show: supplied, or issued by an authority of our own."""

import contextlib
import ssl
import tempfile
from pathlib import Path

from volery.errors import VoleryError
from volery.tls import explain, trusting
from volery_services.bus.plan import Plan


def authority(home: Path, plan: Plan) -> str | None:
    """What clients should trust, in PEM. None under TLS means the system's authorities."""
    if plan.cert or not plan.uses_tls:
        return _read(plan.ca) if plan.ca else None
    from volery_services.bus.authority import Authority

    return Authority.of(home).certificate_pem


def chain_and_key(home: Path, plan: Plan, *, renew: bool = False) -> bytes:
    """One PEM text, so that a server never finds a new certificate beside an old key."""
    if plan.cert and plan.key:
        pem = f"{_read(plan.cert)}\n{_read(plan.key)}".encode()
        _rehearse(pem, authority(home, plan), plan)
        return pem
    from volery_services.bus.authority import Authority

    return Authority.of(home).chain_and_key(plan.names, renew=renew)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise VoleryError("invalid", f"cannot read {path}: {error.strerror}") from None
    if "-----BEGIN " not in text:
        raise VoleryError("invalid", f"{path} is not in PEM format")
    # Exported bundles have notes before each block, and Python refuses those that are not ASCII.
    return text.encode("ascii", errors="ignore").decode()


def _rehearse(pem: bytes, ca: str | None, plan: Plan) -> None:
    """Shake hands in memory as a client would, so that a mistake shows here and not there."""
    if ca and "PRIVATE KEY" in ca:
        raise VoleryError("invalid", f"{plan.ca} holds a private key, and every client gets it")
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryFile() as file:
        file.write(pem)
        file.flush()
        try:
            serving.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            message = f"{plan.key} is not the key of {plan.cert}, or it has a passphrase"
            raise VoleryError("invalid", message) from None
    for host in plan.advertise:
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = trusting(ca).wrap_bio(down, up, server_hostname=host)
        server = serving.wrap_bio(up, down, server_side=True)
        try:
            for end in (client, server, client):
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            raise VoleryError("invalid", f"{plan.cert}: {explain(error, host)}") from None
