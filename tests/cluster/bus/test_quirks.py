"""Rare behaviour of nats-server and nats-py that the chaos benchmark met, staged on purpose."""

import asyncio
import time

import pytest

from volery.errors import VoleryError
from volery.runtime import leadership
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential
from volery_services.scheduler.shell import log


@pytest.fixture
async def bus(cluster):
    cluster.start_control_plane("scheduler")
    async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
        yield bus


async def test_a_connection_that_dies_silently_is_replaced(bus):
    dead = bus.connection
    await dead._close(dead.CLOSED, do_cbs=False)

    async with asyncio.timeout(60):
        while not bus.is_connected:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    await bus.connection.flush()
    assert bus.connections == 2


@pytest.mark.parametrize(("denials", "is_damage"), [(3, False), (1000, True)])
async def test_a_message_counts_as_missing_only_if_it_stays_so(
    cluster, bus, monkeypatch, denials, is_damage
):
    job = await asyncio.to_thread(cluster.client.submit, ["true"])  # Or `bus` would miss pings.
    real_get, left = Stream.get, iter(range(denials))

    async def get(stream, sequence):
        is_denied = sequence == 1 and next(left, None) is not None
        return None if is_denied else await real_get(stream, sequence)

    monkeypatch.setattr(Stream, "get", get)
    monkeypatch.setattr(log, "_RETRY_S", 0)
    reader = log.Log(bus)
    reader._stream.is_replicated = True

    if is_damage:
        with pytest.raises(VoleryError, match="message 1 is missing"):
            await reader.catch_up()
    else:
        await reader.catch_up()
        assert job in reader.state.jobs


async def test_a_cancel_that_comes_together_with_jetstreams_answer_is_not_lost(shared):
    async with await Bus.connect(Credential.read(shared.home / SERVICE_CREDENTIAL)) as bus:
        register = leadership.register_of(bus, "scheduler")
        for turns in range(20):
            reading = asyncio.create_task(register.last(leadership.subject_of("scheduler")))
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.005)  # noqa: ASYNC251
            was_in_time = reading.cancel()
            await asyncio.wait([reading])
            assert reading.cancelled() == was_in_time
