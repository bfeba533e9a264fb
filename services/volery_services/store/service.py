"""Runs the store on the bus. One instance leads, and the others stand by.

Instances share no queue group: nats-server 2.9 never drops a frozen member with pending messages.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from volery import limits
from volery.messages import api, subjects, verbs
from volery.messages.protocol import OutputChunk
from volery.messages.stdin import AskInput, SendInput
from volery.runtime import service_health
from volery.runtime.leadership import Leadership
from volery.runtime.levels import announce_level
from volery.runtime.permits import Permits
from volery.runtime.request_gate import RequestGate
from volery.runtime.requests import answering_bytes
from volery.transport.bus import Bus
from volery.wire import M, Message, build, decode
from volery_services.store import intake
from volery_services.store.blob_store import BlobStore
from volery_services.store.bucket import Bucket, BucketSettings
from volery_services.store.catalogue import RetentionSettings
from volery_services.store.disk_gauge import DiskGauge
from volery_services.store.handlers import BlobHandlers
from volery_services.store.output import OutputStore
from volery_services.store.pager import Pager
from volery_services.store.pieces import Answer, PieceServer
from volery_services.store.relay import relaying
from volery_services.store.scheduler_client import check_rank
from volery_services.store.stdin import InputRelay


async def run(
    bus: Bus,
    output_bytes: int,
    keep_output_s: float,
    config: RetentionSettings,
    objects: BucketSettings | None,
) -> None:
    """Serve until cancelled."""
    # Files have a connection of their own, so that neither a lease nor output waits behind them.
    # So have streams, so that a keystroke waits behind neither.
    async with (
        await Bus.connect(bus.credential, "store-files") as bulk,
        await Bus.connect(bus.credential, "store-streams") as streams,
        Leadership.campaign(bus, "store") as leadership,
        RequestGate.following(bus) as gate,
        DiskGauge.following(bus) as disk,
        asyncio.TaskGroup() as group,
    ):
        output = OutputStore(bus, output_bytes, keep_output_s, disk, config.min_free_disk // 2)
        bucket = objects and Bucket(bulk, objects)
        while True:
            await leadership.until(holds=True)
            new_store = partial(BlobStore, bulk, leadership, config, bucket, disk, output.headroom)
            files = group.create_task(_serve_files(bulk, new_store, output, gate))
            trimming = group.create_task(output.keep_within_size())
            level = group.create_task(announce_level(bus, "output", output.level))
            enqueuing = group.create_task(intake.serve(bus, leadership, gate))
            async with relaying(streams, gate):
                await _serve_output(bus, output, leadership, gate)
            for task in (files, trimming, level, enqueuing):
                task.cancel()


async def _serve_output(
    bus: Bus, output: OutputStore, leadership: Leadership, gate: RequestGate
) -> None:
    """Serve output and input while leading. Output is in JetStream, so two leaders do no harm."""
    permits = Permits(bus.credential.password)

    async def put(subject: str, payload: bytes) -> api.Done:
        # The output follows a line of JSON. An agent of release 0.1.0 puts it inside, as base64.
        line, _, data = payload.partition(b"\n")
        chunk = decode(OutputChunk, line)
        if data:
            chunk = build(OutputChunk, **dict(chunk) | {"data": data})
        node, token, rank = subjects.node_of(subject), chunk.token, chunk.rank
        # Without a valid permit, as after a password change or from a 0.1.0 agent, ask instead.
        if not (user := chunk.user) or not permits.honours(chunk.permit, node, token, rank, user):
            user = (await check_rank(bus, node, token, rank)).user
        await output.put(user, chunk)
        return api.Done()

    async def logs(subject: str, request: api.ReadLogs) -> api.LogPage:
        return await Pager(bus, output, subjects.user_of(subject), request).read()

    def decoding(model: type[M], handle: Callable[[str, M], Awaitable[Message]]) -> Answer:
        return pieces.around(lambda subject, payload: handle(subject, decode(model, payload)))

    relay, pieces = InputRelay(bus), PieceServer()
    for_users = partial(answering_bytes, bus, gate=gate, max_open=limits.OPEN_LOGS)
    for_nodes, from_nodes = partial(answering_bytes, bus), subjects.from_any_node
    async with (
        for_nodes(from_nodes(verbs.WRITE_OUTPUT.name), pieces.around(put)),
        for_users(subjects.api("*", verbs.LOGS.name), decoding(api.ReadLogs, logs)),
        for_nodes(from_nodes(verbs.READ_INPUT.name), decoding(AskInput, relay.on_node)),
        for_users(subjects.api("*", verbs.INPUT.name), decoding(SendInput, relay.on_client)),
    ):
        await leadership.until(holds=False)


async def _serve_files(
    bus: Bus, new_store: Callable[[], BlobStore], output: OutputStore, gate: RequestGate
) -> None:
    """Serve blobs until cancelled. Reload the catalogue whenever another instance may have led."""
    while True:
        store, pieces = new_store(), PieceServer()
        async with contextlib.AsyncExitStack() as stack:
            for subscription in BlobHandlers(bus, store, output, gate).subscriptions(pieces):
                await stack.enter_async_context(subscription)
            stack.enter_context(service_health.ready_unless(store.unready_reason))
            stack.callback(asyncio.create_task(announce_level(bus, "files", store.level)).cancel)
            await store.serve_term()
