"""Rare behaviour of nats-server and nats-py that the chaos benchmark met, staged on purpose."""

import asyncio
import contextlib
import time

import pytest

from tests.security.servers import is_old_server, until
from volery.bus import Bus
from volery.errors import VoleryError
from volery.home import SERVICE_CREDENTIAL, Credential
from volery.runtime import leadership
from volery.runtime.streams import Stream
from volery_services.scheduler import log


@pytest.fixture
async def bus(cluster):
    cluster.start_control_plane("scheduler")
    async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
        yield bus


async def test_a_connection_that_dies_without_a_word_is_replaced(bus):
    dead = bus.connection
    await dead._close(dead.CLOSED, do_cbs=False)

    async with asyncio.timeout(60):
        while not bus.is_connected:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    await bus.connection.flush()
    assert bus.connections == 2


async def ask_in_vain(bus):
    with pytest.raises(VoleryError, match="no service answered"):
        await bus.exchange("volery.internal.unheeded", b"", 0.05)


async def test_an_old_server_is_dialled_once_more_if_the_first_request_meets_silence(bus):
    if not is_old_server():
        pytest.skip("only nats-server 2.9 loses subscriptions when it reloads")
    async with bus.subscribed("volery.internal.unheeded", asyncio.Queue().put):
        await ask_in_vain(bus)
        await until(lambda: bus.connections == 2)

        await ask_in_vain(bus)

        assert not bus._broken.is_set()


async def test_a_connection_that_has_had_an_answer_is_kept_through_silence(bus):
    await bus.exchange("$JS.API.INFO", b"", 60)
    async with bus.subscribed("volery.internal.unheeded", asyncio.Queue().put):
        await ask_in_vain(bus)

        assert (bus.connections, bus._broken.is_set()) == (1, False)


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


async def test_a_stream_can_be_read_while_another_client_creates_it(cluster, bus):
    async with await Bus.connect(bus.credential) as other:
        for role in map(str, range(30)):
            creating = asyncio.create_task(leadership.register_of(other, role).open())
            register = leadership.register_of(bus, role)
            while not creating.done() and bus.is_connected:
                with contextlib.suppress(VoleryError):
                    await register.last(leadership.subject_of(role))
            creating.cancel()
            assert await register.last(leadership.subject_of(role)) is None
