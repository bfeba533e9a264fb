"""Implements `Client.map`. All its calls are known in advance, so they run as array jobs."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.functions import batching
from volery.functions.calls import Call, CallPickler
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
    calls = [Call(code, arguments) for arguments in items.arguments]
    size = batch_size or batching.even_batch_size(len(calls), slots)
    batches = [calls[run] for run in batching.cut([len(call.arguments) for call in calls], size)]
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
        by_job = await asyncio.gather(*running)
    finally:
        for task in running:
            if not task.cancelling():  # A second cancel would stop it from cancelling its job.
                task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    results = (result for results in by_job for result in results)
    return [result.value if result.error is None else result.error for result in results]


class PickledItems:
    """Pickles each item as soon as it is read, because a generator may reuse one object."""

    def __init__(self) -> None:
        self.pickling = CallPickler()
        self.arguments: list[bytes] = []

    def draw(self, items: Iterator[object], limit: int = limits.TASKS_PER_JOB + 1) -> bool:
        """Read and pickle up to `limit` more items. Return whether there were any."""
        before = len(self.arguments)
        for position, item in enumerate(itertools.islice(items, limit), before):
            self.arguments.append(self.pickling.arguments((item,), {}, f"item {position}"))
        if len(self.arguments) > limits.TASKS_PER_JOB:
            cause = f"the items are over the limit of {limits.TASKS_PER_JOB:,}"
            raise VoleryError("too_large", cause)
        return len(self.arguments) > before


async def pickled_items(items: Iterable[object]) -> PickledItems:
    """Pickle `items` in cancellable steps. An iterator is read in this thread, as it may need."""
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
