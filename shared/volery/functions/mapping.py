"""`Client.map`: all the calls are known at once, so they make one array."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from volery import limits
from volery.errors import VoleryError
from volery.files.parcels import off_loop
from volery.functions import batching
from volery.functions.calls import Call, Pickling
from volery.functions.jobs import CallJobs, name_of

_ITEMS_PER_STEP = 2_000
_BATCHES_PER_JOB = limits.PARCEL_FILES // 2


async def map_calls(
    jobs: CallJobs,
    function: Callable[[Any], object],
    items: Iterable[object],
    *,
    slots: int,
    batch_size: int | None,
    return_exceptions: bool,
    timeout_s: float | None,
) -> list[Any]:
    if batch_size is not None and batch_size < 1:
        raise VoleryError("invalid", "batch_size: must be at least 1")
    calls = await _calls(jobs.pickling, function, items)
    most = batch_size or batching.even_batch_size(len(calls), slots)
    batches = [calls[run] for run in batching.cut([len(call.arguments) for call in calls], most)]
    sizes = [sum(len(call.arguments) for call in batch) for batch in batches]
    first_calls = [0, *itertools.accumulate(map(len, batches))]
    running = [
        asyncio.ensure_future(
            jobs.run(
                name_of(function),
                batches[run],
                first_calls[run.start],
                stops_at_failure=not return_exceptions,
                timeout_s=timeout_s,
            )
        )
        for run in batching.cut(sizes, _BATCHES_PER_JOB)
    ]
    try:
        answered = await asyncio.gather(*running)
    finally:
        for task in running:
            if not task.cancelling():  # Twice would interrupt it while it cancels its job.
                task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    answers = (answer for answers in answered for answer in answers)
    return [answer.value if answer.error is None else answer.error for answer in answers]


async def _calls(
    pickling: Pickling, function: Callable[[Any], object], items: Iterable[object]
) -> list[Call]:
    """Items are drawn in this thread, and pickled in another by steps, which can be cancelled."""
    if not callable(function):
        raise VoleryError("invalid", f"expected a function, not {type(function).__name__}")
    code = await off_loop(pickling.function, function)

    def pickle_all(some: list[tuple[int, object]]) -> list[Call]:
        return [
            Call(code, pickling.arguments((item,), {}, f"item {place}")) for place, item in some
        ]

    calls: list[Call] = []
    numbered = enumerate(items)
    while some := list(itertools.islice(numbered, _ITEMS_PER_STEP)):
        calls += await off_loop(pickle_all, some)
        if len(calls) > (most := limits.TASKS_PER_JOB):
            raise VoleryError("too_large", f"the items are over the limit of {most:,}")
    return calls
