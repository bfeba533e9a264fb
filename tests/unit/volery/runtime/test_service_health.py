"""What a service knows of its own health, and the small server that tells it."""

import asyncio
import contextlib
import json

import pytest

from tests.support.ports import claim_ports
from volery.errors import VoleryError
from volery.runtime import clock, service_health
from volery.runtime.health_server import serving_health
from volery.runtime.listening import Address
from volery.runtime.service_health import STALL_S, ServiceHealth


@pytest.fixture
def now(monkeypatch):
    """The clock, in a list of one, for the test to move."""
    now = [0.0]
    monkeypatch.setattr(clock, "now", lambda: now[0])
    return now


@pytest.fixture
def address():
    port, claim = claim_ports()
    with claim:
        yield Address("127.0.0.1", port)


async def started(health, work):
    async def as_a_service():
        service_health.current.set(health)
        service_health.mark_alive("main")
        await work()

    task = asyncio.create_task(as_a_service())
    await asyncio.sleep(0)
    return task


async def test_a_loop_is_stuck_once_it_has_long_shown_no_progress(now):
    task = await started(health := ServiceHealth(), asyncio.Future)
    assert health.liveness_problem(STALL_S) is None
    assert health.liveness_problem(STALL_S + 1) == "its main loop has been stuck for 61 s"

    task.cancel()
    await asyncio.wait([task])
    assert health.liveness_problem(10 * STALL_S) is None


async def test_a_loop_that_has_crashed_is_not_forgotten(now):
    async def crash():
        raise ZeroDivisionError

    await asyncio.gather(await started(health := ServiceHealth(), crash), return_exceptions=True)
    assert health.liveness_problem(0) == "its main loop has crashed"


async def test_a_standby_that_waits_to_lead_is_not_stuck(now):
    async def stand_by():
        service_health.mark_idle()
        await asyncio.Future()

    task = await started(health := ServiceHealth(), stand_by)
    assert health.liveness_problem(1000 * STALL_S) is None
    task.cancel()


async def test_a_loop_whose_own_tasks_read_from_the_bus_is_not_stuck(now):
    async def read():
        now[0] += STALL_S
        service_health.note_attempt()

    async def load():
        await asyncio.gather(read(), read())
        loaded.set()
        await asyncio.Future()

    loaded = asyncio.Event()
    task = await started(health := ServiceHealth(), load)
    await loaded.wait()
    assert health.liveness_problem(2 * STALL_S + 1) is None
    task.cancel()


async def ask(address, request):
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer):
        writer.write(request)
        return await reader.read()


async def test_one_service_that_is_not_ready_makes_its_process_so(address):
    services = {"well": ServiceHealth(checks=[lambda: None]), "young": ServiceHealth()}
    async with serving_health(address, services):
        live = await ask(address, b"HEAD /healthz?verbose HTTP/1.0\r\n\r\n")
        head, body = (await ask(address, b"GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n")).split(
            b"\r\n\r\n"
        )

    assert live.startswith(b"HTTP/1.1 200 ")
    assert live.endswith(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 503 ")
    assert json.loads(body)["services"] == {
        "well": {"ok": True, "problem": None},
        "young": {"ok": False, "problem": "it is starting"},
    }


async def test_idle_and_mistaken_callers_keep_no_probe_out(address):
    async with serving_health(address, {"store": ServiceHealth()}):
        idle = [await asyncio.open_connection(*address) for _ in range(80)]
        assert b" 404 " in await ask(address, b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
        assert await ask(address, b"\x16\x03\xff\r\n\r\n") == b""
        with contextlib.suppress(ConnectionResetError):
            assert await ask(address, b"x" * 20_000) == b""
        assert b" 200 " in await ask(address, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
        for reader, writer in idle:
            writer.write_eof()
            await reader.read()
            writer.close()


async def test_a_port_that_is_taken_is_named(address):
    async with serving_health(address, {}):
        with pytest.raises(VoleryError, match=f"--health: cannot listen on {address}: .* in use"):
            await serving_health(address, {}).__aenter__()
