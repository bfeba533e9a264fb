"""Reads, replaces or creates the log, for `volery backup`, `restore` and `bootstrap`."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from volery.errors import VoleryError
from volery.messages.intake import StoredBatch
from volery.runtime import intake
from volery.runtime.election import TAKEOVER_S
from volery.runtime.leadership import Leadership
from volery.transport.bus import Bus
from volery_services.scheduler.lifecycle import enrolment
from volery_services.scheduler.shell.log import Deposed, Log
from volery_services.scheduler.state import snapshot
from volery_services.scheduler.state.cluster import Head, State
from volery_services.scheduler.state.ledger import Ledger
from volery_services.scheduler.state.rules import Rules

T = TypeVar("T")

_JETSTREAM_S = 30
_WRITE_S = 300
_RETRY_S = 0.2


async def read(bus: Bus) -> tuple[Log, State]:
    """Read the log as a standby would, and return it with a copy of its state for a backup.

    The copy carries the enqueued jobs. They are read first, as they only ever move into the log.
    """
    journal = await _opened(bus)
    enqueued = await _with_retries(partial(_read_intake, bus))
    await catch_up(journal)
    if not journal.state.head.position:
        raise VoleryError("not_found", "the log is empty: no scheduler has run on this bus")
    state = await asyncio.to_thread(lambda: snapshot.load(snapshot.dump(journal.state)))
    state.head.lineage = ""
    for stored in enqueued:
        state.head.intake.carry(stored)
    return journal, state


async def catch_up(journal: Log) -> None:
    await _with_retries(journal.catch_up)


async def take(bus: Bus) -> tuple[State, bytes]:
    """Return the state, and a snapshot of it that is marked as a backup."""
    _, state = await read(bus)
    return state, await asyncio.to_thread(snapshot.dump, state)


async def restore(
    bus: Bus,
    state: State,
    *,
    replace: bool,
    prepare: Callable[[State], Awaitable[None]] | None = None,
) -> None:
    """Replace the log by `state`. The next scheduler recognises a backup by its empty lineage.

    `prepare` is called with the state that is about to be replaced, after all checks have passed
    and while no scheduler can lead.
    """
    journal, is_damaged = await _opened(bus), False
    async with _as_the_only_writer(bus):
        try:
            await catch_up(journal)
        except VoleryError as error:
            if not (is_damaged := error.code == "damaged"):
                raise
        present = journal.state
        if present.jobs and not replace and not _is_unused_copy(present.head, state.head):
            message = f"the log holds {len(present.jobs)} job(s); --replace drops them"
            raise VoleryError("conflict", message)
        if prepare:
            await prepare(present)
        state.head.last_job = max(state.head.last_job, present.head.last_job)
        ledger = Ledger(state, Rules(), partial(secrets.token_hex, 8))
        enrolment.carry_over(ledger, present.head.directory)
        if is_damaged:
            await journal.discard()
        if not await _write(journal, state):
            cause = "a scheduler wrote to the log meanwhile; stop them all, and restore again"
            raise VoleryError("conflict", cause)


async def bootstrap(bus: Bus) -> bool:
    """Create a log with no jobs, unless a log exists. Return whether this call created it."""
    journal = await _opened(bus)
    await catch_up(journal)
    if journal.state.head.position:
        return False
    return await _write(journal, State(Head(lineage=secrets.token_hex(8), position=1)))


async def _read_intake(bus: Bus) -> list[StoredBatch]:
    await (stream := intake.stream_on(bus)).create()
    return [stored async for stored in intake.read(stream, await stream.bounds())]


async def _with_retries(call: Callable[[], Awaitable[T]]) -> T:
    """Retry the call while the bus restarts or elects a new server."""
    tries_left = round(_JETSTREAM_S / _RETRY_S)
    while True:
        try:
            return await call()
        except VoleryError as error:
            if error.code != "unavailable" or not (tries_left := tries_left - 1):
                raise
        await asyncio.sleep(_RETRY_S)


def _is_unused_copy(present: Head, saved: Head) -> bool:
    """Return whether the log holds just this backup, as after an interrupted restore."""
    return not present.lineage and (present.position, present.at) == (saved.position, saved.at)


async def _write(journal: Log, state: State) -> bool:
    """Replace the log, and return False if another writer came first."""
    try:
        async with asyncio.timeout(_WRITE_S):
            await journal.replace(state)
    except Deposed:
        return False
    except TimeoutError:
        raise VoleryError("unavailable", f"cannot write the log: {journal.trouble}") from None
    return True


@contextlib.asynccontextmanager
async def _as_the_only_writer(bus: Bus) -> AsyncIterator[None]:
    async with Leadership.campaign(bus, "scheduler") as leadership:
        try:
            async with asyncio.timeout(TAKEOVER_S + 2):
                await leadership.until(holds=True)
        except TimeoutError:
            raise VoleryError("conflict", "a scheduler is running; stop them all first") from None
        yield


async def _opened(bus: Bus) -> Log:
    journal = Log(bus)
    try:
        async with asyncio.timeout(_JETSTREAM_S):
            await journal.open()
    except TimeoutError:
        raise VoleryError("unavailable", "JetStream does not answer") from None
    return journal
