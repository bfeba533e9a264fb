"""Answers `/healthz` and `/readyz`, on the services' own event loop and with no web framework."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus

import h11

from volery.runtime import clock
from volery.runtime.listening import Address, listen
from volery.runtime.service_health import ServiceHealth

_REQUEST_S = 5.0
_REQUEST_BYTES = 8192
_OPEN_REQUESTS = 64
_HEADERS = [
    ("Content-Type", "application/json"),
    ("Cache-Control", "no-store"),
    ("Connection", "close"),
]

_PROBES: dict[bytes, Callable[[ServiceHealth], str | None]] = {
    b"/healthz": lambda health: health.liveness_problem(clock.now()),
    b"/readyz": lambda health: health.liveness_problem(clock.now()) or health.readiness_problem(),
}


@contextlib.asynccontextmanager
async def serving_health(
    address: Address, services: Mapping[str, ServiceHealth]
) -> AsyncIterator[None]:
    """Serve the health probes of these services over HTTP during the block."""
    clients: dict[asyncio.StreamWriter, None] = {}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(clients) >= _OPEN_REQUESTS:  # Drop the oldest, or idle ones would block probes.
            del clients[oldest := next(iter(clients))]
            oldest.close()
        clients[writer] = None
        try:
            async with asyncio.timeout(_REQUEST_S):
                writer.write(_response(await reader.readuntil(b"\r\n\r\n"), services))
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, h11.ProtocolError):
            pass
        finally:
            clients.pop(writer, None)
            writer.close()

    socket = listen(address, "--health")
    with contextlib.closing(await asyncio.start_server(answer, sock=socket, limit=_REQUEST_BYTES)):
        yield


def _response(head: bytes, services: Mapping[str, ServiceHealth]) -> bytes:
    http = h11.Connection(h11.SERVER)
    http.receive_data(head)
    request = http.next_event()
    assert isinstance(request, h11.Request)
    report: dict[str, object]
    probe = _PROBES.get(request.target.partition(b"?")[0])
    if probe and request.method in (b"GET", b"HEAD"):
        found = {name: _report_entry(health, probe(health)) for name, health in services.items()}
        is_ok = all(entry["ok"] for entry in found.values())
        status = HTTPStatus.OK if is_ok else HTTPStatus.SERVICE_UNAVAILABLE
        report = {"ok": is_ok, "services": found}
    else:
        status, report = HTTPStatus.NOT_FOUND, {"error": "GET /healthz or /readyz"}
    body = json.dumps(report).encode() + b"\n"
    headers = [*_HEADERS, ("Content-Length", str(len(body)))]
    response = http.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    return response if request.method == b"HEAD" else response + body


def _report_entry(health: ServiceHealth, problem: str | None) -> dict[str, object]:
    leader_status = health.leader_status()._asdict() if health.leader_status else {}
    return {"ok": problem is None, "problem": problem, **leader_status}
