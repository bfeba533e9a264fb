"""Lets users' requests in, for a service that does not keep the directory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self
from weakref import WeakValueDictionary

from volery.errors import VoleryError
from volery.messages.directory_snapshot import DirectorySnapshot
from volery.messages.verbs import Verb
from volery.runtime import clock, directory
from volery.runtime.fairness import Throttle
from volery.transport.bus import Bus


class RequestGate:
    """Until a scheduler has answered, it knows of no limit and of no admin but the first."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._roll = DirectorySnapshot(version="", logins=[])
        self._revoked: set[str] = set()
        self._throttle = Throttle()
        self._turnstiles = WeakValueDictionary[str, asyncio.Lock]()

    @classmethod
    @contextlib.asynccontextmanager
    async def following(cls, bus: Bus) -> AsyncIterator[Self]:
        gate = cls(bus)
        async with asyncio.TaskGroup() as group:
            following = group.create_task(directory.follow(bus, gate._learn))
            yield gate
            following.cancel()

    async def admit(self, user: str, verb: Verb[Any, Any]) -> None:
        """Wait for the request's turn. Raise if the user is revoked, too fast or lacks the right.

        Only the verb's handler can tell who owns a job or a blob, so it checks `Who.OWNER`.
        """
        if user in self._revoked and user != self._bus.credential.admin:
            raise VoleryError("denied", f"user {user} has been revoked")
        verb.check_admin(user, self.is_admin(user))
        self._throttle.check(user, self._roll.rates.get(user, self._roll.default_rate), clock.now())
        # One for each user in each turn of the loop, so that others' requests are read meanwhile.
        async with self._turnstiles.setdefault(user, asyncio.Lock()):
            await asyncio.sleep(0)

    def is_admin(self, user: str) -> bool:
        return user == self._bus.credential.admin or user in self._roll.admins

    def _learn(self, roll: DirectorySnapshot) -> None:
        users = (login for login in roll.logins if login.kind == "user")
        self._revoked = {user.name for user in users if user.password_hash is None}
        self._roll = roll.model_copy(update={"logins": []})
