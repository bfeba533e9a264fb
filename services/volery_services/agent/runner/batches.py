"""The agent's end of a sprint: it sees out the tasks that have passed. See `keeper.sprint`."""

import asyncio

from volery.messages.protocol import Assignment, Cause, RankEnd
from volery.runtime import clock
from volery_services.agent.keeper.batch import order_at
from volery_services.agent.launch import launch_specs
from volery_services.agent.pool.keeper_handle import Slot
from volery_services.agent.runner.context import Site
from volery_services.agent.runner.waiting import WaitingFiles

_LOST = RankEnd(cause=Cause.LOST, detail="the task's keeper died")


class Sprint:
    def __init__(self, site: Site, record: launch_specs.Record, slot: Slot) -> None:
        self.slot = slot
        self._site = site
        self._record = record
        self._tasks = (record.assignment, *record.followers)
        self._ends: list[RankEnd] = []
        self._unconfirmed: set[str] = set()
        self._all_confirmed = asyncio.Event()

    @property
    def passed(self) -> tuple[Assignment, ...]:
        return self._tasks[: len(self._ends)]

    async def settle(self) -> launch_specs.Record | None:
        """The record of the ordinary rank that remains. If the keeper has died, all are lost."""
        slot, backstop, lead = self.slot, self._site.backstop, self._record.assignment.key
        if (status := await slot.peek_status()) is None:
            await self._site.pool.end_of(slot, None)
            self._ends = [_LOST] * len(self._tasks)
        else:
            self._ends = [RankEnd.model_validate(end) for end in status.get("passed", ())]
        self._unconfirmed = {assignment.key for assignment in self.passed}
        if status is None:
            backstop.drop(lead)
            return None
        assert slot.order
        last, slot.order = self._tasks[len(self._ends)], order_at(slot.order, len(self._ends))
        backstop.hand_on(lead, last.key)
        return self._record.model_copy(update={"assignment": last, "followers": ()})

    async def see_out(self) -> None:
        """Return when the scheduler has let go of all that have passed."""
        core, now = self._site.core, clock.now()
        core.on_settled(self._record.assignment.key, len(self._ends), now)
        async with asyncio.TaskGroup() as shipments:
            for place, (assignment, end) in enumerate(zip(self.passed, self._ends, strict=True)):
                if end is not _LOST:
                    core.on_started(assignment.key, self._record.start, now)
                if end.output_bytes or end is _LOST:
                    shipments.create_task(self._ship(place, assignment, end))
                else:
                    core.on_ended(assignment.key, end, now)
            self._site.wake()
        if self._unconfirmed:
            await self._all_confirmed.wait()

    def discard(self, key: str) -> None:
        self._unconfirmed.discard(key)
        if not self._unconfirmed:
            self._all_confirmed.set()

    async def _ship(self, place: int, assignment: Assignment, end: RankEnd) -> None:
        site = self._site
        with (waiting := WaitingFiles(site, assignment.key, self.slot, end)).watched():
            await site.shipper_for(assignment, self.slot, place).finish(waiting.store_is_away)
        site.core.on_ended(assignment.key, end, clock.now())
        site.wake()
