"""Runs a blocking network call in a thread that does not delay the end of its process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def detached(work: Callable[[], T]) -> T:
    """Run `work` in a thread of its own. A pool's would make Ctrl-C wait for a silent server."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="bucket", daemon=True).start()
    return await asyncio.wrap_future(future)
