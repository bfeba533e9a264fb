"""Saving the scheduler's state to a file, and putting it back."""

import asyncio
import secrets
from functools import partial

from volery.bus import Bus
from volery.errors import VoleryError
from volery.runtime.election import TAKEOVER_S
from volery.runtime.leadership import Leadership
from volery_services.scheduler import enrolment, snapshot
from volery_services.scheduler.ledger import Ledger
from volery_services.scheduler.log import Log
from volery_services.scheduler.rules import Rules
from volery_services.scheduler.state import State

_JETSTREAM_S = 30


async def take(bus: Bus) -> tuple[State, bytes]:
    """Read the log as a standby would, so that the leader is not disturbed."""
    journal = await _opened(bus)
    await journal.catch_up()
    state = journal.state
    if not state.head.position:
        raise VoleryError("not_found", "the log is empty: no scheduler has run on this bus")
    state.head.lineage = ""
    return state, snapshot.dump(state)


async def restore(bus: Bus, state: State, *, replace: bool) -> None:
    """Make `state` the whole log. The next scheduler sees from its lineage that it is a backup."""
    journal = await _opened(bus)
    async with Leadership.campaign(bus, "scheduler") as leadership:
        try:
            async with asyncio.timeout(TAKEOVER_S + 2):
                while not leadership.leads():  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise VoleryError("conflict", "a scheduler is running; stop them all first") from None
        try:
            await journal.catch_up()
        except VoleryError as error:
            if error.code != "damaged":
                raise
        if (present := len(journal.state.jobs)) and not replace:
            raise VoleryError("conflict", f"the log holds {present} job(s); --replace drops them")
        state.head.last_job = max(state.head.last_job, journal.state.head.last_job)
        ledger = Ledger(state, Rules(), partial(secrets.token_hex, 8))
        enrolment.carry_over(ledger, journal.state.head.directory)
        await journal.replace(state)


async def _opened(bus: Bus) -> Log:
    journal = Log(bus)
    try:
        async with asyncio.timeout(_JETSTREAM_S):
            await journal.open()
    except TimeoutError:
        raise VoleryError("unavailable", "JetStream does not answer") from None
    return journal
