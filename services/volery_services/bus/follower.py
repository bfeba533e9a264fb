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
from volery.runtime import service_health
from volery.runtime.directory import follow
from volery.runtime.levels import announce_disk
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential, credential_file
from volery_services.bus.accounts import CachedLogin, LoginCache
from volery_services.bus.config import AccountsFile, ServerFiles
from volery_services.bus.initial_logins import FILES

log = structlog.get_logger()

_NO_BUS = "users and nodes cannot change until the bus answers"
_LOST_LOGINS = "the log has lost logins that the bus still admits; add each again"
_POLL_S = 1.0
_CHECK_AGE_S = 3600
_REST_PER_LOGIN_S = 0.001
"""The time that a server needs at a reload to check one client's password hash again."""

BusFiles = ServerFiles | AccountsFile


class Follower:
    """Rewrites the target's files when their inputs change, and then calls `reload`."""

    def __init__(self, home: Path, target: BusFiles, reload: Callable[[], Awaitable[None]]) -> None:
        self._home = home
        self._target = target
        self._reload = reload
        self._logins = self._saved = LoginCache.read(target.login_cache)
        self._logins_changed = asyncio.Event()
        self._lost_logins: set[str] = set()
        self._problems: dict[str, str] = {}
        self._bus: Bus | None = None

    async def run(self) -> None:
        with service_health.ready_unless(self._unready_reason):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen())
                await self._keep_current()

    def _unready_reason(self) -> str | None:
        if not (self._bus and self._bus.is_connected):
            return _NO_BUS
        return next((f"{event}: {cause}" for event, cause in self._problems.items()), None)

    async def _listen(self) -> None:
        while not self._bus:
            try:
                credential = Credential.load(credential_file(SERVICE_CREDENTIAL, self._home))
                self._bus = await Bus.connect(credential, "follower")
            except VoleryError as error:
                self._report_problem(_NO_BUS, error)
                await asyncio.sleep(_POLL_S)
        self._problems.pop(_NO_BUS, None)
        async with self._bus as bus, asyncio.TaskGroup() as group:
            if isinstance(self._target, ServerFiles):
                group.create_task(announce_disk(bus, self._target.store))
            await follow(bus, self._on_directory)

    def _on_directory(self, snapshot: DirectorySnapshot) -> None:
        seen = {}
        for each in snapshot.logins:
            name = each.name if each.kind == "user" else subjects.login_of_node(each.name)
            seen[name] = CachedLogin(changed_at=each.changed_at, password_hash=each.password_hash)
        if (logins := self._logins.updated_with(seen.items())) != self._logins:
            self._logins = logins
            self._logins_changed.set()
        if (lost := logins.hashes.keys() - seen.keys()) - self._lost_logins:
            log.warning(_LOST_LOGINS, count=len(lost), some=sorted(lost)[:20])
        self._lost_logins = lost

    async def _keep_current(self) -> None:
        done = None
        while True:
            service_health.mark_alive("follower")
            self._logins_changed.clear()
            wanted = self._logins, self._fingerprint()
            if wanted != done and await self._apply(wanted[0]):
                done = wanted
                await asyncio.sleep(len(self._logins.logins) * _REST_PER_LOGIN_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._logins_changed.wait()

    def _fingerprint(self) -> list[object]:
        """Return a value that changes when an input file is replaced, and hourly for renewals."""
        marks: list[object] = [time.time() // _CHECK_AGE_S]
        credentials = (credential_file(name, self._home) for name in FILES.values())
        for path in (*credentials, *self._target.sources()):
            with contextlib.suppress(OSError):
                status = path.stat()
                marks.append((status.st_ino, status.st_mtime_ns))
        return marks

    async def _apply(self, logins: LoginCache) -> bool:
        """Update the files, reload if any changed, and return whether every step succeeded."""
        # A failed step blocks no other, since a bad certificate must not delay a revocation.
        steps: dict[str, Callable[[], bool | None]] = {
            "bus.json and the initial credentials": self._target.reread,
            "the list of logins": lambda: self._save(logins),
            "the certificate": self._target.write_certificate,
            "the configuration": lambda: self._target.write_config(logins.hashes),
        }
        outcomes = []
        for name, step in steps.items():
            try:
                outcomes.append(await asyncio.to_thread(step))
                self._problems.pop(f"cannot update {name}", None)
            except (VoleryError, OSError) as error:
                self._report_problem(f"cannot update {name}", error)
        if any(outcomes):
            await self._reload()
            log.info("the bus's configuration has changed", added_logins=len(logins.hashes))
        return len(outcomes) == len(steps)

    def _save(self, logins: LoginCache) -> None:
        if logins is not self._saved:
            logins.write(self._target.login_cache)
            self._saved = logins

    def _report_problem(self, event: str, error: Exception) -> None:
        """Record a problem for the readiness probe, and log it unless it is a repeat."""
        if self._problems.get(event) != str(error):
            self._problems[event] = str(error)
            log.warning(event, cause=str(error))
