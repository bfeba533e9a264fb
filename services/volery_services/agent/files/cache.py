"""Folders that a node builds once for many ranks. Those unused for longest make room."""

import asyncio
import contextlib
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from volery.files.blobs import off_loop, working_in
from volery.files.unpacking import remove
from volery.wire import Message, encode
from volery_services.agent.files import trees
from volery_services.agent.isolation.tenant import AGENT, Tenant

Build = Callable[[Path], Awaitable[object]]

_FORMAT = 1
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Label(Message):
    """Written once a folder is whole, under the same name, where no tenant can reach it."""

    format: int
    boot: str
    """Nothing here is synced to disk, so nothing is trusted after a restart of the machine."""
    key: str
    folder: Path
    size: int


@dataclass
class _Entry:
    folder: Path
    label: Path
    size: int
    users: set[str] = field(default_factory=set)

    def lies_in(self, place: Path) -> bool:
        return self.folder.parent == place and self.label.exists() and self.folder.exists()


class Cache:
    """What a rank uses stays until the rank is released, even if that is over the bound."""

    def __init__(self, folder: Path, most_bytes: int, annex: Path | None = None) -> None:
        """`annex` has a folder for each tenant's user, if an earlier agent had any."""
        self._folder = folder
        self._most_bytes = most_bytes
        self._boot = _BOOT_ID.read_text().strip()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._used_by: dict[str, set[str]] = {}
        self._builds = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._rubbish: list[Path] = []
        self._recover(annex)

    def latest_first(self) -> Iterable[str]:
        return reversed(self._entries)

    def used_by(self, user: str) -> list[str]:
        return sorted(self._used_by.get(user, ()))

    async def get(self, key: str, user: str, build: Build, tenant: Tenant = AGENT) -> Path:
        """`build` fills an empty folder. If it does not succeed, the next caller's is tried."""
        async with self._builds.setdefault(key, asyncio.Lock()):
            entry = self._entries.get(key)
            if is_new := not (entry and entry.lies_in(tenant.cache or self._folder)):
                self._entries[key] = await self._build(key, build, tenant)
            self.pin(key, user)
        if is_new:
            await self.make_room(0)
        return self._entries[key].folder

    def pin(self, key: str, user: str) -> None:
        if entry := self._entries.get(key):
            entry.users.add(user)
            self._used_by.setdefault(user, set()).add(key)
            self._entries.move_to_end(key)

    def release(self, user: str) -> None:
        for key in self._used_by.pop(user, ()):
            if entry := self._entries.get(key):
                entry.users.discard(user)

    async def make_room(self, size: int) -> None:
        excess = size + sum(entry.size for entry in self._entries.values()) - self._most_bytes
        for key, entry in list(self._entries.items()):
            if excess > 0 and not entry.users:
                excess -= self._entries.pop(key).size
                entry.label.unlink(missing_ok=True)
                self._rubbish.append(entry.folder)
        while self._rubbish:
            await _throw_away(self._rubbish.pop())

    async def empty(self) -> None:
        await self.make_room(self._most_bytes)

    async def _build(self, key: str, build: Build, tenant: Tenant) -> _Entry:
        """In its final place, since a virtual environment cannot be moved."""
        name = secrets.token_hex(6)
        entry = _Entry((tenant.cache or self._folder) / name, self._folder / f"{name}.json", 0)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tenant.make_folder(entry.folder)
            await build(entry.folder)
            entry.size = await off_loop(trees.seal, entry.folder)
            label = _Label(
                format=_FORMAT, boot=self._boot, key=key, folder=entry.folder, size=entry.size
            )
            entry.label.write_bytes(encode(label))
        except BaseException:
            await _throw_away(entry.folder)
            raise
        return entry

    def _recover(self, annex: Path | None) -> None:
        present = {*self._folder.glob("*"), *(annex.glob("*/*") if annex else ())}
        for path in sorted(self._folder.glob("*.json"), key=lambda path: path.lstat().st_mtime):
            with contextlib.suppress(OSError, ValidationError):
                label = _Label.model_validate_json(path.read_bytes())
                if (label.format, label.boot) == (_FORMAT, self._boot) and label.folder in present:
                    self._entries[label.key] = _Entry(label.folder, path, label.size)
                    present -= {label.folder, path}
        self._rubbish = list(present)


async def _throw_away(path: Path) -> None:
    """With the agent's rights, as it may be any user's."""
    with working_in(None):
        await off_loop(remove, path)
