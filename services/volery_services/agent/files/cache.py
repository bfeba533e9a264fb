"""An LRU cache of folders, such as sent files and virtual environments, that ranks share."""

import asyncio
import contextlib
import functools
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from volery.files.blobs import off_loop, working_in
from volery.files.unpacking import remove
from volery.wire import Message, encode
from volery_services.agent.files import trees
from volery_services.agent.isolation.tenant import AGENT, Tenant

Build = Callable[[Path], Awaitable[object]]

_FORMAT = 1
_ALIASES = 4
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Unsealed(NamedTuple):
    """A build returns this if its files must keep their modes, as those of an image must."""

    size: int


class _Manifest(Message):
    """The file that marks a cached folder as complete. It is kept where no tenant can write."""

    format: int
    boot: str
    """The machine's boot id. Nothing is synced to disk, so a reboot invalidates the entry."""
    key: str
    folder: Path
    size: int
    aliases: tuple[str, ...] = ()


@dataclass
class _Entry:
    folder: Path
    manifest: Path
    size: int
    device: int
    aliases: tuple[str, ...] = ()
    ranks: set[str] = field(default_factory=set)

    def is_intact_in(self, place: Path) -> bool:
        return self.folder.parent == place and self.manifest.exists() and self.folder.exists()


class Cache:
    """An entry is never evicted while a rank uses it, even if the cache is over its limit."""

    def __init__(self, folder: Path, most_bytes: int, tenant_caches: Path | None = None) -> None:
        """`tenant_caches` holds the per-user cache folders that an earlier agent left, if any."""
        self._folder = folder
        self._most_bytes = most_bytes
        self._boot = boot_id()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._used_by: dict[str, set[str]] = {}
        self._builds = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._garbage: list[Path] = []
        self._reserved: dict[str, int] = {}
        self._recover(tenant_caches)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def folder_for(self, tenant: Tenant) -> Path:
        """Return the folder that holds the tenant's entries, which may be on another disk."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return tenant.cache or self._folder

    def size_of(self, key: str) -> int:
        return self._entries[key].size

    def unused_bytes(self, device: int, but: Container[str] = ()) -> int:
        return sum(entry.size for entry in self._on(device, but) if not entry.ranks)

    def pinned_bytes(self, device: int, rank: str, but: Container[str]) -> int:
        return sum(entry.size for entry in self._on(device, but) if rank in entry.ranks)

    def latest_first(self) -> Iterable[str]:
        return reversed(self._entries)

    def aliases_of(self, key: str) -> tuple[str, ...]:
        return self._entries[key].aliases

    def add_alias(self, key: str, alias: str) -> None:
        """Note a name by which the entry was asked for. Only the latest few are kept."""
        if alias not in (entry := self._entries[key]).aliases:
            entry.aliases = (alias, *entry.aliases)[:_ALIASES]
            self._save(key, entry)

    def used_by(self, rank: str) -> list[str]:
        return sorted(self._used_by.get(rank, ()))

    async def get(self, key: str, rank: str, build: Build, tenant: Tenant = AGENT) -> Path:
        """Return the folder for `key`, pinned for `rank`. If it is missing, `build` fills it."""
        async with self._builds.setdefault(key, asyncio.Lock()):
            entry = self._entries.get(key)
            if is_new := not (entry and entry.is_intact_in(tenant.cache or self._folder)):
                self._entries.pop(key, None)  # The room for its replacement must be counted.
                try:
                    self._entries[key] = await self._build(key, build, tenant)
                finally:
                    self._reserved.pop(key, None)
            self.pin(key, rank)
        if is_new:
            await self.make_room(0)
        return self._entries[key].folder

    def pin(self, key: str, rank: str) -> None:
        if entry := self._entries.get(key):
            entry.ranks.add(rank)
            self._used_by.setdefault(rank, set()).add(key)
            self._entries.move_to_end(key)

    def unpin(self, key: str, rank: str) -> None:
        self._used_by.get(rank, set()).discard(key)
        if entry := self._entries.get(key):
            entry.ranks.discard(rank)

    def release(self, rank: str) -> None:
        for key in self._used_by.pop(rank, ()):
            if entry := self._entries.get(key):
                entry.ranks.discard(rank)

    async def make_room(self, size: int) -> None:
        """Evict entries until `size` more bytes would be within the cache's own limit."""
        total = sum(entry.size for entry in self._entries.values()) + sum(self._reserved.values())
        await self.evict(None, size + total - self._most_bytes)

    async def reserve(self, key: str, size: int) -> bool:
        """Hold room within the limit for the entry being built, unless those in use leave none."""
        used = sum(entry.size for entry in self._entries.values() if entry.ranks)
        used += sum(held for other, held in self._reserved.items() if other != key)
        if has_room := used + size <= self._most_bytes:
            self._reserved[key] = size
            await self.make_room(0)
        return has_room

    async def evict(self, device: int | None, excess: int) -> None:
        """Remove unused entries, on one disk or any, until `excess` bytes are gone."""
        for key, entry in list(self._entries.items()):
            if excess > 0 and not entry.ranks and device in (None, entry.device):
                excess -= self._entries.pop(key).size
                entry.manifest.unlink(missing_ok=True)
                self._garbage.append(entry.folder)
        await self.remove_garbage()

    async def remove_garbage(self) -> None:
        """Remove evicted folders, and those that an earlier agent left unfinished."""
        while self._garbage:
            await _remove_as_agent(self._garbage.pop())

    async def empty(self) -> None:
        await self.make_room(self._most_bytes)

    def _on(self, device: int, but: Container[str]) -> Iterable[_Entry]:
        return (it for key, it in self._entries.items() if it.device == device and key not in but)

    async def _build(self, key: str, build: Build, tenant: Tenant) -> _Entry:
        """Build an entry in its final place, since a virtual environment cannot be moved."""
        name = secrets.token_hex(6)
        place = self.folder_for(tenant)
        entry = _Entry(place / name, self._folder / f"{name}.json", 0, place.stat().st_dev)
        try:
            tenant.make_folder(entry.folder)
            if isinstance(built := await build(entry.folder), Unsealed):
                entry.size = built.size
            else:
                entry.size = await off_loop(trees.seal, entry.folder)
            self._save(key, entry)
        except BaseException:
            await _remove_as_agent(entry.folder)
            raise
        return entry

    def _save(self, key: str, entry: _Entry) -> None:
        manifest = _Manifest(
            format=_FORMAT,
            boot=self._boot,
            key=key,
            folder=entry.folder,
            size=entry.size,
            aliases=entry.aliases,
        )
        entry.manifest.write_bytes(encode(manifest))

    def _recover(self, tenant_caches: Path | None) -> None:
        present = {*self._folder.glob("*"), *(tenant_caches.glob("*/*") if tenant_caches else ())}
        for path in sorted(self._folder.glob("*.json"), key=lambda path: path.lstat().st_mtime):
            with contextlib.suppress(OSError, ValidationError):
                manifest = _Manifest.model_validate_json(path.read_bytes())
                is_current = manifest.format == _FORMAT and manifest.boot == self._boot
                if is_current and manifest.folder in present:
                    device = manifest.folder.lstat().st_dev
                    self._entries[manifest.key] = _Entry(
                        manifest.folder, path, manifest.size, device, manifest.aliases
                    )
                    present -= {manifest.folder, path}
        self._garbage = list(present)


@functools.cache
def boot_id() -> str:
    """Return the machine's boot id. Files that were never synced are trusted only within one."""
    return _BOOT_ID.read_text().strip()


async def _remove_as_agent(path: Path) -> None:
    """Remove a folder with the agent's rights, since it may belong to any user."""
    with working_in(None):
        await off_loop(remove, path)
