"""`Client.map`: all the calls are known at once, so they make one array."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.functions import batching
from volery.functions.calls import Call, Pickling
from volery.functions.jobs import CallJobs, name_of

_ITEMS_PER_STEP = 2_000
_BATCHES_PER_JOB = limits.BLOB_FILES // 2


async def map_calls(
    jobs: CallJobs,
    function: Callable[[Any], object],
    items: "PickledItems",
    *,
    slots: int,
    batch_size: int | None,
    return_exceptions: bool,
    timeout_s: float | None,
) -> list[Any]:
    if batch_size is not None and batch_size < 1:
        raise VoleryError("invalid", "batch_size: must be at least 1")
    if not callable(function):
        raise VoleryError("invalid", f"expected a function, not {type(function).__name__}")
    code = await off_loop(items.pickling.function, function)
    calls = [Call(code, arguments) for arguments in items]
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


class PickledItems:
    """Items that were each pickled as they were drawn, since a generator may reuse its object."""

    def __init__(self) -> None:
        self.pickling = Pickling()
        self.arguments: list[bytes] = []

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.arguments)

    def draw(self, items: Iterator[object], most: int = limits.TASKS_PER_JOB + 1) -> bool:
        """Add up to `most` items, and return whether there were any."""
        before = len(self.arguments)
        for place, item in enumerate(itertools.islice(items, most), before):
            self.arguments.append(self.pickling.arguments((item,), {}, f"item {place}"))
        if len(self.arguments) > limits.TASKS_PER_JOB:
            cause = f"the items are over the limit of {limits.TASKS_PER_JOB:,}"
            raise VoleryError("too_large", cause)
        return len(self.arguments) > before


async def pickled_items(items: Iterable[object]) -> PickledItems:
    """An iterator is drawn in this thread, and a list in another. Both go by cancellable steps."""
    if isinstance(items, PickledItems):
        return items
    pickled, iterator = PickledItems(), iter(items)
    if isinstance(items, list | tuple | range):
        while await off_loop(pickled.draw, iterator, _ITEMS_PER_STEP):
            pass
    else:
        while pickled.draw(iterator, _ITEMS_PER_STEP // 20):  # noqa: ASYNC110
            await asyncio.sleep(0)
    return pickled
