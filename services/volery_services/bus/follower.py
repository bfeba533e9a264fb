"""Keeps a server's files in step with the directory, the credentials and the certificate."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.directory_snapshot import DirectorySnapshot
from volery.runtime import vitals
from volery.runtime.directory import follow
from volery.runtime.levels import announce_disk
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential, credential_file
from volery_services.bus.config import AccountsFile, ServerFiles
from volery_services.bus.founders import FILES
from volery_services.bus.register import Entry, Register

log = structlog.get_logger()

_NO_BUS = "users and nodes cannot change until the bus answers"
_LOOK_S = 1.0
_CHECK_AGE_S = 3600
_REST_PER_LOGIN_S = 0.001
"""What a server takes at a reload to check one client's hash again."""

Target = ServerFiles | AccountsFile


class Follower:
    def __init__(self, home: Path, target: Target, reload: Callable[[], Awaitable[None]]) -> None:
        self._home = home
        self._target = target
        self._reload = reload
        self._register = self._saved = Register.read(target.register)
        self._has_news = asyncio.Event()
        self._strangers: set[str] = set()
        self._complaints: dict[str, str] = {}
        self._bus: Bus | None = None

    async def run(self) -> None:
        with vitals.ready_unless(self._hindrance):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen())
                await self._keep_current()

    def _hindrance(self) -> str | None:
        if not (self._bus and self._bus.is_connected):
            return _NO_BUS
        return next((f"{event}: {cause}" for event, cause in self._complaints.items()), None)

    async def _listen(self) -> None:
        while not self._bus:
            try:
                credential = Credential.load(credential_file(SERVICE_CREDENTIAL, self._home))
                self._bus = await Bus.connect(credential, "follower")
            except VoleryError as error:
                self._complain(_NO_BUS, error)
                await asyncio.sleep(_LOOK_S)
        self._complaints.pop(_NO_BUS, None)
        async with self._bus as bus, asyncio.TaskGroup() as group:
            if isinstance(self._target, ServerFiles):
                group.create_task(announce_disk(bus, self._target.store))
            await follow(bus, self._learn)

    def _learn(self, roll: DirectorySnapshot) -> None:
        news = {
            each.name if each.kind == "user" else subjects.login_of_node(each.name): Entry(
                changed_at=each.changed_at, password_hash=each.password_hash
            )
            for each in roll.logins
        }
        if (register := self._register.learning(news.items())) != self._register:
            self._register = register
            self._has_news.set()
        known, self._strangers = self._strangers, register.hashes.keys() - news.keys()
        if self._strangers - known:
            log.warning(
                "the log has lost logins that the bus still admits; add each again",
                count=len(self._strangers),
                some=sorted(self._strangers)[:20],
            )

    async def _keep_current(self) -> None:
        done = None
        while True:
            vitals.beat("follower")
            self._has_news.clear()
            wanted = self._register, self._glance()
            if wanted != done and await self._apply(wanted[0]):
                done = wanted
                await asyncio.sleep(len(self._register.logins) * _REST_PER_LOGIN_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S):
                    await self._has_news.wait()

    def _glance(self) -> list[object]:
        """What differs once a source has been replaced, or a certificate may have aged."""
        marks: list[object] = [time.time() // _CHECK_AGE_S]
        credentials = (credential_file(name, self._home) for name in FILES.values())
        for path in (*credentials, *self._target.sources()):
            with contextlib.suppress(OSError):
                status = path.stat()
                marks.append((status.st_ino, status.st_mtime_ns))
        return marks

    async def _apply(self, register: Register) -> bool:
        """A step that fails holds up no other: a bad certificate must not delay a revocation."""
        steps: dict[str, Callable[[], bool | None]] = {
            "the plan and the founders' credentials": self._target.reread,
            "the list of logins": lambda: self._save(register),
            "the certificate": self._target.write_certificate,
            "the configuration": lambda: self._target.write_config(register.hashes),
        }
        outcomes = []
        for name, step in steps.items():
            try:
                outcomes.append(await asyncio.to_thread(step))
                self._complaints.pop(f"cannot update {name}", None)
            except (VoleryError, OSError) as error:
                self._complain(f"cannot update {name}", error)
        if any(outcomes):
            await self._reload()
            log.info("the bus's configuration has changed", added_logins=len(register.hashes))
        return len(outcomes) == len(steps)

    def _save(self, register: Register) -> None:
        if register is not self._saved:
            register.write(self._target.register)
            self._saved = register

    def _complain(self, event: str, error: Exception) -> None:
        if self._complaints.get(event) != str(error):
            self._complaints[event] = str(error)
            log.warning(event, cause=str(error))
