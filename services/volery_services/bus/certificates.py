"""The certificate that the servers show: supplied, or issued by an authority of our own."""

import contextlib
import os
import ssl
from pathlib import Path

from volery.errors import VoleryError
from volery.transport import tls
from volery_services.bus.plan import Plan


def prepare(home: Path, plan: Plan, *, renew: bool) -> None:
    """For `init`, which alone may found an authority: no client would trust another's."""
    if not plan.cert:
        from volery_services.bus.authority import Authority

        Authority.found_in(home)
    chain_and_key(home, plan, renew=renew)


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
    """Shake hands in memory as the peers would, so that a mistake shows here and not there."""
    if ca and "PRIVATE KEY" in ca:
        raise VoleryError("invalid", f"{plan.ca} holds a private key, and every client gets it")
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    for context in (server, client):
        _equip(context, pem, ca, plan)
    for host in plan.advertise:
        try:
            _shake_hands(client, server, host)
        except ssl.SSLError as error:
            raise VoleryError("invalid", f"{plan.cert}: {_explain(error, host)}") from None
    if plan.servers > 1:
        server.verify_mode = ssl.CERT_REQUIRED
        try:
            _shake_hands(client, server, plan.advertise[0])
        except ssl.SSLError:
            cause = "three servers show it to each other, so it must allow client authentication"
            raise VoleryError("invalid", f"{plan.cert}: {cause}") from None


def _equip(context: ssl.SSLContext, pem: bytes, ca: str | None, plan: Plan) -> None:
    try:
        if ca:
            context.load_verify_locations(cadata=ca)
        else:
            context.load_default_certs()
    except ssl.SSLError:
        raise VoleryError("invalid", f"{plan.ca} is not a certificate in PEM format") from None
    with open(os.memfd_create("pem"), "wb") as file:  # The key must not touch a disk.
        file.write(pem)
        file.flush()
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            message = f"{plan.key} is not the key of {plan.cert}, or it has a passphrase"
            raise VoleryError("invalid", message) from None


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext, host: str) -> None:
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, True)
    for end in ends * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()


def _explain(error: ssl.SSLError, host: str) -> str:
    return tls.explain(
        error,
        host,
        if_misnamed="it must name each host of --advertise",
        if_unknown="give that with --ca, and put any intermediates after the certificate",
    )
