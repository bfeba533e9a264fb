"""Waits for the servers of a three-server bus to replicate their streams."""

import asyncio
import contextlib

import nats.errors

from tests.support.waiting import eventually
from volery import VoleryError
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential

_HEARD_NS = 2e9


def wait_until_replicated(cluster):
    """Wait until every server has all of every stream, and return who leads each stream."""

    async def leaders():
        with contextlib.suppress(nats.errors.Error, VoleryError):
            async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
                streams = await bus.connection.jetstream(timeout=1).streams_info()
            if streams and all(_is_replicated(stream.cluster) for stream in streams):
                return {s.config.name: s.cluster.leader.replace("volery", "bus") for s in streams}
        return None

    return eventually(lambda: asyncio.run(leaders()), every_s=0.2)


def wait_until_an_emptied_server_can_vote(cluster):
    """Wait until a server that lost its store has copied the streams and their definitions.

    Until then its vote does not count. A leader goes on calling it current until the next write,
    so the caller writes to the log first, and this adds a stream.
    """

    async def add_stream():
        with contextlib.suppress(nats.errors.Error, VoleryError):
            async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
                jetstream = bus.connection.jetstream(timeout=2)
                await jetstream.add_stream(name="LATEST", subjects=["latest"], num_replicas=3)
                return await jetstream.publish("latest")
        return None

    eventually(lambda: asyncio.run(add_stream()), every_s=0.2)
    wait_until_replicated(cluster)


def _is_replicated(group):
    if not (group and group.leader and group.replicas):
        return False
    # A deposed leader that has just come back still calls its followers current.
    return all(r.current and not r.lag and r.active < _HEARD_NS for r in group.replicas)
