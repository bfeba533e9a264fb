"""Connects a command to the bus, for the requests that `Client` has no method for."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from volery.transport.connection import Connection
from volery.transport.home import CLIENT_CREDENTIAL, Credential, credential_file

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
