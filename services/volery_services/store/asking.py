"""How the store waits for others: the scheduler, and JetStream."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from volery.messages.store_queries import Query
from volery.transport.bus import Bus
from volery.wire import M

T = TypeVar("T")

_ANSWER_S = 1.0


async def ask_scheduler(
    bus: Bus, question: Query, reply: type[M], timeout_s: float = _ANSWER_S
) -> M:
    return await bus.request(question.subject, question, reply, timeout_s)


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """As asyncio's, but the first failure ends the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
