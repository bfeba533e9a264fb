"""nats-servers that a test configures for itself, and clients that have no Volery in them."""

import asyncio
import contextlib
import socket
import subprocess
from urllib.parse import urlsplit

import nats

from tests.support.waiting import eventually
from volery import VoleryError
from volery.transport import tls
from volery.transport.bus import Bus
from volery_services.bus.program import find_program


@contextlib.contextmanager
def running(command, log, env=None):
    """A command that starts a server, from when that is ready."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        eventually(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        process.wait(60)


def own_server(folder, port, config, program=None):
    (path := folder / f"{port}.conf").write_text(f'host: "127.0.0.1"\nport: {port}\n{config}')
    return running([program or find_program(), "--config", path], path.with_suffix(".log"))


async def bare(credential, errors=None):
    return await nats.connect(
        credential.url,
        user=credential.user,
        password=credential.password,
        tls=tls.trusting(credential.ca) if credential.ca else None,
        inbox_prefix=f"_INBOX_{credential.user}",
        allow_reconnect=False,
        error_cb=(errors or asyncio.Queue()).put,
    )


async def until(probe):
    """As `eventually`, while our connections go on answering the server's pings."""
    return await asyncio.to_thread(eventually, probe)


def shown_certificate(credential):
    """Its serial number, or None if the handshake failed."""
    url, context = urlsplit(credential.url), tls.trusting(credential.ca)
    with contextlib.suppress(OSError), socket.create_connection((url.hostname, url.port)) as plain:
        plain.makefile("rb").readline()
        with context.wrap_socket(plain, server_hostname=url.hostname) as secure:
            return secure.getpeercert()["serialNumber"]
    return None


def refusal(credential):
    """Why the credential does not get us in, or None if it does."""

    async def log_in():
        await (await Bus.connect(credential)).close()

    try:
        asyncio.run(log_in())
    except VoleryError as error:
        return error.message
    return None


def is_admitted(credential):
    return refusal(credential) is None


def is_refused(credential):
    """And not merely unanswered."""
    return "refused the credential" in (refusal(credential) or "")
