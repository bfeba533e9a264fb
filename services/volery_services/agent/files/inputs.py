"""Fetches a rank's inputs: files, packages, calls, secrets, its line and its parents' results."""

import asyncio
import contextlib
import errno
import secrets
import shutil
import weakref
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.fetching import fetch
from volery.files.link import StoreLink
from volery.files.listing import Entry, damaged, decode_listing
from volery.files.packing import everything_in
from volery.files.stored_lists import StoredList
from volery.files.transfer import Download
from volery.files.unpacking import apply_attributes, remove, unpack
from volery.messages import verbs
from volery.messages.files import BlobKind, ForRank, ListResults
from volery.messages.protocol import Assignment, JobDescriptor
from volery.messages.secrets import AskSecrets
from volery.parameters import TaskValues
from volery.runtime import clock
from volery_services.agent import layout
from volery_services.agent.files import packages, projects, trees
from volery_services.agent.files.cache import Build, Cache
from volery_services.agent.files.disk import Claim, Disk, Need
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.keeper.launch import ResourceLimits
from volery_services.agent.pool.keeper_pool import KeeperPool

_REMEMBER_S = 30.0
_LISTING = "listing"
_LISTS_KEPT = 8

FailedInstalls = dict[tuple[str, str], tuple[VoleryError, float]]
"""Recent install errors and their times, by job and recipe, so that an array tries only once."""


@dataclass
class InputFetcher:
    """Fetches inputs through the cache. Keys name the user, so a hash reveals nobody's files.

    Each method reserves room before it writes, and raises `NoRoomError` if there is none now.
    """

    cache: Cache
    link: StoreLink
    task: Assignment
    job: JobDescriptor
    tenant: Tenant
    disk: Disk
    claim: Claim

    async def sent(self, digest: str, scratch: Path | None = None) -> Path:
        """Return the cached files. With `scratch`, also reserve room for a copy there."""
        key = self.cache_key(BlobKind.SENT, digest)

        def needs(size: int) -> dict[str, Need]:
            copy = {str(scratch): Need(scratch, size)} if scratch else {}
            return {key: Need(self.cache.folder_for(self.tenant), size), **copy}

        async def download(folder: Path) -> None:
            blob = await Download.open(self.link, BlobKind.SENT, digest, digest)
            await self.disk.take(self.claim, needs(blob.size))
            await self.cache.make_room(blob.size)
            await unpack(self._within_room(blob.chunks(), needs), folder)

        folder = await self._cached(BlobKind.SENT, digest, download)
        await self.disk.take(self.claim, needs(self.cache.size_of(key)))
        return folder

    async def copy_files(
        self, digest: str, attributes: str | None, scratch: Path, *, is_cached: bool
    ) -> None:
        """Put the sent files in `scratch`. Unless `is_cached`, they take only half the room."""
        if is_cached:
            await trees.copy(await self.sent(digest, scratch), scratch)
            self.disk.written(self.claim, str(scratch))
        else:
            blob = await Download.open(self.link, BlobKind.SENT, digest, digest)
            await self.unpack(blob.chunks(), scratch)
        if attributes:
            await off_loop(_apply_listing, await self._listing(attributes), scratch)

    async def write_inputs(self, scratch: Path) -> None:
        """Write the job's `inputs` into `scratch`, in place of sent files with the same paths."""
        files, name = self.job.spec.inputs, f"{scratch}/inputs"
        size = trees.size_on_disk(Entry(path, "file", len(data)) for path, data in files.items())
        await self.disk.take(self.claim, {name: Need(scratch, size)})
        await off_loop(_write_files, files, scratch)
        self.disk.written(self.claim, name)

    async def secrets(self, identity: str) -> dict[str, str]:
        """Return the values of the job's secrets by name. `identity` is this agent's."""
        from volery.runtime.sealing import unseal

        task, key = self.task, secrets.token_hex(32)
        request = AskSecrets(token=task.token, rank=task.rank, identity=identity, key=key)
        values = unseal(key, (await self.link.ask(verbs.RANK_SECRETS, request)).data, task.token)
        if values is None:
            raise VoleryError("unavailable", "the reply was not the scheduler's")
        return dict(zip(self.job.spec.secrets, values.decode().split("\0"), strict=True))

    def forget_sent(self, digest: str) -> None:
        """Let the cache evict sent files that the rank needs no more."""
        self.claim.needs.pop(key := self.cache_key(BlobKind.SENT, digest), None)
        self.disk.written(self.claim, key)
        self.cache.unpin(key, self.task.key)

    async def unpack(self, chunks: AsyncGenerator[bytes, None], folder: Path) -> None:
        """Unpack a blob into one of the rank's own folders."""
        await unpack(self._within_room(chunks, lambda n: {str(folder): Need(folder, n)}), folder)
        self.disk.written(self.claim, str(folder))

    async def install(
        self, venv: Path, failed: FailedInstalls, pool: KeeperPool, rank_limits: ResourceLimits
    ) -> list[str]:
        """Give the rank a virtual environment in `venv`, and return the folders to add to PATH."""
        spec, scratch = self.job.spec, self.claim.folder / layout.SCRATCH
        installer = packages.Installer(spec, pool, self.tenant, rank_limits)
        installed = partial(self._installed, installer, failed)
        if spec.project_dir is None:
            recipe = packages.VenvRecipe(spec, await self.sent(spec.files) if spec.files else None)
            shared = [await installed(recipe.digest, recipe.build)]
            await off_loop(packages.overlay, venv, *shared)
        else:
            project = await off_loop(projects.Project, spec, scratch)
            source = await installed(project.source_digest, project.install_source)
            dependencies = await installed(
                project.dependencies_digest, project.install_dependencies
            )
            await off_loop(project.overlay, source, dependencies, venv)
            shared = [source, dependencies]
        return packages.programs_of(venv, *shared)

    async def _installed(
        self,
        installer: packages.Installer,
        failed: FailedInstalls,
        digest: str,
        install: Callable[[Path, packages.Installer], Awaitable[None]],
    ) -> Path:
        """Return the cached folder with this digest, which `install` fills if it is missing."""
        attempt = self.job.token, digest

        async def build(folder: Path) -> None:
            for old in [key for key, (_, at) in failed.items() if clock.now() - at > _REMEMBER_S]:
                del failed[old]
            if attempt in failed and self.task.attempt == 1:
                raise VoleryError(*failed[attempt][0].args)
            free = shutil.disk_usage(folder).free
            try:
                await install(folder, installer)
            except OSError as error:
                if error.errno == errno.ENOSPC:  # Only now is anything known about its size.
                    self.claim.needs[self.cache_key("packages", digest)] = Need(folder.parent, free)
                raise
            except VoleryError as error:
                failed[attempt] = error, clock.now()
                raise

        return await self._cached("packages", digest, build)

    async def fetch_parent_results(self, folder: Path) -> None:
        """Fetch the parent jobs' results. An array or gang shares one read-only copy per node."""
        link, spec = self.link, self.job.spec
        for parent in (await link.ask(verbs.PARENTS, link.request(ForRank))).parents:
            place = folder / str(parent.id)
            if parent.version and (spec.is_array or spec.rank_count > 1):
                key = self.cache_key(BlobKind.RESULTS, parent.version)
                bring = partial(self._bring_results, parent.id, None, key)
                shared = await self._cached(BlobKind.RESULTS, parent.version, bring)
                await off_loop(place.symlink_to, shared)
            else:
                task = None if parent.version else self.task.task
                await self._bring_results(parent.id, task, str(place), place)
                self.disk.written(self.claim, str(place))

    async def _bring_results(self, job: int, task: int | None, name: str, folder: Path) -> None:
        page = await self.link.ask(verbs.RESULTS, self.link.request(ListResults, id=job, task=task))
        await self.disk.take(self.claim, {name: Need(folder.parent, page.total_size)})
        await fetch(self.link, job, folder, task=task, for_dependant=True)

    async def _within_room(
        self, chunks: AsyncGenerator[bytes, None], needs: Callable[[int], dict[str, Need]]
    ) -> AsyncGenerator[bytes, None]:
        """Pass a blob on, but first reserve what its listing says that its files will take."""
        async with contextlib.aclosing(chunks):
            head = bytearray()
            async for chunk in chunks:
                head += chunk
                if b"\n" in chunk or len(head) > limits.LISTING_BYTES:
                    break
            line, is_whole = head.partition(b"\n")[:2]
            if is_whole:
                entries = await off_loop(decode_listing, bytes(line))
                await self.disk.take(self.claim, needs(trees.size_on_disk(entries)))
            yield bytes(head)
            head.clear()  # Many downloads may wait for their next chunk, so none holds its last.
            chunk = b""
            async for chunk in chunks:
                yield chunk
                del chunk

    async def _listing(self, digest: str) -> Path:
        async def download(folder: Path) -> None:
            blob = await Download.open(self.link, BlobKind.SENT, digest, digest)
            if blob.size > limits.LISTING_BYTES:
                raise damaged("its list of files has no end")
            listing = b"".join([chunk async for chunk in blob.chunks()])
            await off_loop((folder / _LISTING).write_bytes, listing)

        return await self._cached(_LISTING, digest, download) / _LISTING

    async def _cached(self, kind: str, name: str, build: Build) -> Path:
        return await self.cache.get(self.cache_key(kind, name), self.task.key, build, self.tenant)

    def cache_key(self, kind: str, name: str) -> str:
        """Return a cache key. It includes the owner, since a user's account can change."""
        owner = ids[0] if (ids := self.tenant.ids) else "walled" if self.tenant.cache else "agent"
        return f"{kind}/{self.job.user}/{owner}/{name}"


def _write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        for parent in reversed(Path(name).parents[:-1]):
            if (folder / parent).is_symlink() or (folder / parent).is_file():
                raise VoleryError("invalid", f"the sent file {parent} is in the way of {name}")
            (folder / parent).mkdir(exist_ok=True)
        remove(folder / name)
        with open(folder / name, "xb") as file:
            file.write(data)


def _apply_listing(listing: Path, scratch: Path) -> None:
    """Apply the listed modes and times, but only to entries that match a file in `scratch`."""
    kinds = {found.entry.path: found.entry.kind for found in everything_in(scratch)}
    entries = decode_listing(listing.read_bytes())
    apply_attributes((entry for entry in entries if kinds.get(entry.path) == entry.kind), scratch)


class LineReader:
    """Gives a task its line and parameters, and keeps the latest stored lists open."""

    def __init__(self) -> None:
        self._lists: OrderedDict[tuple[str, str], StoredList] = OrderedDict()
        self._turns = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    async def values(self, link: StoreLink, job: JobDescriptor, task: int) -> TaskValues:
        if not (listed := job.spec.stored_lines):
            return job.spec.values_of(task)
        async with self._turns.setdefault(key := (job.user, listed.digest), asyncio.Lock()):
            stored = self._lists.pop(key, None) or await StoredList.open(link, listed)
            self._lists[key] = stored
            if len(self._lists) > _LISTS_KEPT:
                self._lists.popitem(last=False)
            stored.read_through(link)
            return await stored.values_of(job.spec, task)
