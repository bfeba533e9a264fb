"""Commits a rank's checkpoints on its node, and ships them while the rank runs on.

A commit waits here as a private copy of its files, or as the ref of a checkpoint that is saved but
not logged yet. The second is for a `checkpoint_dir`, and for a disk with no room for a copy. Each
has a folder in the keeper's folder, where a later agent finds it.
"""

import asyncio
import contextlib
import errno
import json
import os
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import structlog

from volery.errors import VoleryError
from volery.files.blobs import off_loop, working_in
from volery.files.unpacking import remove
from volery.messages.activities import SAVING_CHECKPOINT
from volery.messages.protocol import Committed
from volery_services.agent.files import backlog, saving, snapshots, trees
from volery_services.agent.files.activity import Activity, Step
from volery_services.agent.files.cache import boot_id
from volery_services.agent.files.checkpoints import Checkpoints, Saved
from volery_services.agent.files.disk import Disk
from volery_services.agent.files.snapshots import Snapshot

log = structlog.get_logger()

_FORMAT = 1
_MANIFEST, _FAILURE = "manifest.json", "failure.json"
_RETRY_S = 1.0
_REFUSALS = 15
"""How often the scheduler must say that other ranks make no commits before that is believed. After
an outage, it may not have heard from them yet."""


class Sender(Protocol):
    """What an `Outbox` needs from its rank's runner."""

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]: ...

    async def flush_output(self) -> None: ...


class _Failure(NamedTuple):
    number: int
    code: str
    message: str
    is_raised: bool = False

    def __str__(self) -> str:
        return saving.as_detail(f"checkpoint {self.number} was not stored: {self.message}")


@dataclass
class Outbox:
    """Holds one rank's commits in `folder`, which only the agent may enter."""

    folder: Path
    place: Checkpoints
    in_gang: bool
    """Whether other ranks must commit the same numbers."""
    disk: Disk
    activity: Activity
    sender: Sender

    def __post_init__(self) -> None:
        self._waiting: dict[int, Snapshot | Saved] = {}
        self._in_flight: int | None = None
        self._shipped = self._whole = self._inherited = self._refusals = 0
        self._has_exited = False
        self._failure: _Failure | None = None
        self._shipping: asyncio.Task[None] | None = None

    def recover(self, commits: int) -> None:
        """Go on with what an earlier agent has left of the first `commits`."""
        self._inherited = commits
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if path.name == _FAILURE:
                    self._set_failure(_Failure(*json.loads(path.read_bytes())))
                elif commit := _read_manifest(path / _MANIFEST):
                    self._waiting[int(path.name)] = commit
        self._keep_shipping()

    async def commit(self, number: int, take: Callable[[snapshots.Save], Awaitable[None]]) -> None:
        """Keep the snapshot that `take` passes on. Then raise if an earlier commit has failed."""

        async def keep(snapshot: Snapshot) -> None:
            await off_loop(self.place.check, snapshot.contents)
            if not (self.place.is_remote and await self._keep_copy(number, snapshot)):
                await self._add(number, await self._save(number, snapshot, step))

        if number not in self._waiting:  # A call is repeated after a restart of the agent.
            with self.activity.step(f"{SAVING_CHECKPOINT} {number}") as step:
                await take(keep)
            for old in backlog.superseded(self._waiting, in_gang=self.in_gang):
                if old != self._in_flight:
                    await self._drop(old)
        if (failure := self._failure) and not failure.is_raised:
            self._set_failure(failure._replace(is_raised=True))
            raise VoleryError(failure.code, str(failure))

    async def finish(self) -> str | None:
        """Wait until all is shipped, and return a note if the latest try has failed."""
        self._has_exited = True
        if self._shipping:
            await asyncio.wait([self._shipping])
        return self._failure and str(self._failure)

    async def close(self) -> None:
        if self._shipping:
            self._shipping.cancel()
            await asyncio.wait([self._shipping])

    # Taking a commit in.

    async def _keep_copy(self, number: int, snapshot: Snapshot) -> bool:
        """Return False if there is no room. The task must be left enough for its next state."""
        size = trees.size_on_disk(it.entry for it in snapshot.sources)
        while True:
            async with self.disk.room_if_any(self.folder.parent, 2 * size) as has_room:
                if has_room:
                    return await self._copy(number, snapshot)
            others = (n for n, it in self._waiting.items() if isinstance(it, Snapshot))
            if not (copies := set(others) - {self._in_flight}):
                return False
            await self._drop(backlog.first_to_give_up(copies))

    async def _copy(self, number: int, snapshot: Snapshot) -> bool:
        try:
            await self._add(number, await snapshots.copy(snapshot, await self._new_folder(number)))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        finally:
            if number not in self._waiting:
                await self._drop(number)
        return number in self._waiting

    async def _new_folder(self, number: int) -> Path:
        await self._drop(number)
        self.folder.mkdir(0o700, exist_ok=True)
        (folder := self.folder / str(number)).mkdir()
        return folder

    async def _add(self, number: int, commit: Snapshot | Saved) -> None:
        if isinstance(commit, Saved):
            await self._new_folder(number)
        with working_in(None):
            await off_loop(_write_manifest, self.folder / str(number) / _MANIFEST, commit)
            self._waiting[number] = commit
            self._keep_shipping()

    async def _drop(self, number: int) -> None:
        """Delete a commit that is logged, has failed or is superseded."""
        commit = self._waiting.pop(number, None)
        (self.folder / str(number) / _MANIFEST).unlink(missing_ok=True)
        with working_in(None):
            await off_loop(remove, self.folder / str(number))
        may_be_logged = number == self._in_flight or number <= self._inherited
        if isinstance(commit, Saved) and not may_be_logged:
            await self.place.forget(commit)

    # Shipping.

    def _keep_shipping(self) -> None:
        if self._waiting and (not self._shipping or self._shipping.done()):
            self._shipping = self.sender.start(self._ship_all())

    async def _ship_all(self) -> None:
        with self.activity.step(SAVING_CHECKPOINT) as step:
            while self._waiting:
                by_roundness = self.in_gang and not self._has_exited
                self._in_flight = number = backlog.next_to_ship(
                    self._waiting, self._shipped, by_roundness=by_roundness
                )
                step.label, step.detail = f"{SAVING_CHECKPOINT} {number}", ""
                await self._try_to_ship(number, step)
                with contextlib.suppress(OSError):
                    for done in [n for n in self._waiting if n == number or n <= self._whole]:
                        await self._drop(done)
                self._in_flight = None

    async def _try_to_ship(self, number: int, step: Step) -> None:
        try:
            with saving.as_volery_error():
                await self._ship(number, step)
        except VoleryError as error:
            log.warning("could not store a checkpoint", number=number, cause=error.message)
            if number > max(self._shipped, self._failure.number if self._failure else 0):
                self._set_failure(_Failure(number, error.code, error.message))
        else:
            self._shipped = max(self._shipped, number)
            if self._failure and self._failure.number < number:
                self._set_failure(None)

    async def _ship(self, number: int, step: Step) -> None:
        async def save(snapshot: Snapshot) -> None:
            self._waiting[number] = await self._save(number, snapshot, step)

        if isinstance(copy := self._waiting[number], Snapshot):
            await snapshots.save_what_fits(copy, save)
        saved = self._waiting[number]
        assert isinstance(saved, Saved)
        step.detail = "sending the output before it"
        await self.sender.flush_output()
        step.detail = "waiting for the scheduler" + " or other ranks" * self.in_gang
        self._whole = (await self._log(number, saved)).whole

    async def _save(self, number: int, snapshot: Snapshot, step: Step) -> Saved:
        while True:
            try:
                return await self.place.save(snapshot.contents, number, step.on_progress)
            except VoleryError as error:
                if error.code not in saving.OUTAGES:
                    raise
            step.detail = "the store does not answer"
            await asyncio.sleep(_RETRY_S)

    async def _log(self, number: int, saved: Saved) -> Committed:
        while True:
            try:
                committed = await self.place.log(saved, number)
            except VoleryError as error:
                if error.code == "too_large" and self._refusals < _REFUSALS:
                    self._refusals += 1
                elif error.code not in saving.OUTAGES:
                    raise
                await asyncio.sleep(_RETRY_S)
            else:
                self._refusals = 0
                return committed

    def _set_failure(self, failure: _Failure | None) -> None:
        self._failure = failure
        self.activity.warn(str(failure) if failure else "")
        with contextlib.suppress(OSError):
            if failure:
                (self.folder / _FAILURE).write_text(json.dumps(failure))
            else:
                (self.folder / _FAILURE).unlink()


def _write_manifest(path: Path, commit: Snapshot | Saved) -> None:
    kind = "saved" if isinstance(commit, Saved) else "copy"
    manifest = {"format": _FORMAT, "boot": boot_id(), kind: commit}
    (draft := path.with_suffix(".new")).write_text(json.dumps(manifest))
    os.replace(draft, path)


def _read_manifest(path: Path) -> Snapshot | Saved | None:
    """Return the commit, unless it is a copy from before a reboot, as copies are not synced."""
    manifest = json.loads(path.read_bytes())
    if manifest["format"] != _FORMAT:
        return None
    if "saved" in manifest:
        return Saved(*manifest["saved"])
    return Snapshot.from_json(manifest["copy"]) if manifest["boot"] == boot_id() else None
