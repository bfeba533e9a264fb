"""What a client sends to a server that is not the one it expects."""

import asyncio
import contextlib
import json
import math
import ssl

import pytest

from tests.support.certificates import supply
from volery import VoleryError
from volery.transport.bus import Bus
from volery.transport.home import Credential

PASSWORD = "the-password"


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr("volery.transport.bus._RECONNECT_DELAY_S", 0.01)


@contextlib.asynccontextmanager
async def impostor(greeting, certificates=None, refusals=math.inf):
    """Yields its port, and a queue with what it could read of each connection."""
    heard = asyncio.Queue()

    async def serve(reader, writer):
        line = b""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            info = {"version": "2.15.1", "auth_required": True, "max_payload": 1 << 20, **greeting}
            writer.write(f"INFO {json.dumps(info)}\r\n".encode())
            if certificates:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(certificates / "cert", certificates / "key")
                await writer.start_tls(context)
            line = await reader.readline()
            if line.startswith(b"CONNECT"):
                await reader.readline()
                is_refused = heard.qsize() < refusals
                writer.write(b"-ERR 'Authorization Violation'\r\n" if is_refused else b"PONG\r\n")
        heard.put_nowait(line)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], heard


async def outcome(url, ca, heard):
    """The client's complaint, and whether the server learnt its password."""
    message = "no bus answers"
    while "no bus answers" in message:  # A busy machine can miss the client's deadline.
        with pytest.raises(VoleryError) as raised:
            await Bus.connect(Credential(url=url, user="ann", password=PASSWORD, ca=ca))
        message = raised.value.message
    lines = [await heard.get(), *(heard.get_nowait() for _ in range(heard.qsize()))]
    return message, PASSWORD.encode() in b"".join(lines)


@pytest.mark.parametrize(
    ("address", "has_ca", "is_sent"),
    [
        ("nats://127.0.0.1", False, True),
        ("tls://127.0.0.1", False, False),
        ("nats://127.0.0.1", True, False),
        ("nats://127.1", False, False),  # It is loopback, but only a resolver says so.
    ],
)
async def test_clear_text_is_for_loopback_alone(tmp_path, address, has_ca, is_sent):
    supply(tmp_path)
    ca = (tmp_path / "ca").read_text() if has_ca else None

    async with impostor({}) as (port, heard):
        message, was_sent = await outcome(f"{address}:{port}", ca, heard)

    assert was_sent == is_sent
    assert ("offers no TLS" in message) != is_sent


@pytest.mark.parametrize(
    ("options", "trusted", "cause"),
    [
        ({}, "shown", "refused the credential"),
        ({}, "other", "unknown authority"),
        ({}, None, "unknown authority"),
        ({"names": ["other.test"]}, "shown", "is not for 127.0.0.1"),
        ({"age_days": 400}, "shown", "has expired"),
        ({"age_days": -9}, "shown", "not valid yet"),
    ],
)
async def test_only_the_right_certificate_earns_the_password(tmp_path, options, trusted, cause):
    supply(tmp_path / "other")
    supply(tmp_path / "shown", **options)
    ca = trusted and (tmp_path / trusted / "ca").read_text()

    async with impostor({"tls_required": True}, tmp_path / "shown") as (port, heard):
        message, was_sent = await outcome(f"tls://127.0.0.1:{port}", ca, heard)

    assert cause in message
    assert was_sent == (cause == "refused the credential")


async def test_being_turned_away_once_during_a_reload_is_no_refusal():
    async with impostor({}, refusals=1) as (port, heard):
        credential = Credential(url=f"nats://127.0.0.1:{port}", user="ann", password=PASSWORD)

        await (await Bus.connect(credential)).close()

        assert PASSWORD.encode() in await heard.get()
