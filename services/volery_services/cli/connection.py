"""Connects a command to the bus, for the requests that `Client` has no method for."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from volery.messages.verbs import Q, Verb
from volery.transport.connection import Connection
from volery.transport.home import CLIENT_CREDENTIAL, Credential, credential_file
from volery.wire import M

T = TypeVar("T")


def run_connected(work: Callable[[Connection], Awaitable[T]], retry_for_s: float = 20) -> T:
    """Run `work` on an event loop with the user's connection, which retries unanswered requests."""

    async def run() -> T:
        connection = Connection(Credential.load(credential_file(CLIENT_CREDENTIAL)), retry_for_s)
        try:
            return await work(connection)
        finally:
            await connection.close()

    return asyncio.run(run())


def ask(verb: Verb[Q, M], request: Q) -> M:
    return run_connected(lambda connection: connection.ask(verb, request))


def ask_all_pages(verb: Verb[Q, M], request: Q) -> list[M]:
    async def collect(connection: Connection) -> list[M]:
        return [page async for page in connection.pages(verb, request)]

    return run_connected(collect)
