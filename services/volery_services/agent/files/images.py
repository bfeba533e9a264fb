"""Gives a rank its job's image: agrees on the digest with the scheduler, and fills the cache.

Each user has their own copy of an image, pulled with their own login. So the cache opens no private
image to anyone else, and a job owns the files that it may want to change.
"""

import asyncio
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.messages import verbs
from volery.messages.image_names import ImageName, cache_alias
from volery.messages.images import AskImage
from volery.runtime import clock
from volery.units import Size, format_seconds
from volery_services.agent import layout
from volery_services.agent.files.activity import Step
from volery_services.agent.files.cache import Unsealed
from volery_services.agent.files.disk import Need
from volery_services.agent.files.inputs import InputFetcher
from volery_services.agent.images import puller
from volery_services.agent.images.manifests import Defaults
from volery_services.agent.images.tools import ImageError, OutageError, Tools
from volery_services.agent.keeper.launch import ResourceLimits
from volery_services.agent.pool.keeper_pool import KeeperPool
from volery_services.agent.settings import AgentSettings

T = TypeVar("T")

_KIND = "image"
_JOBS_REMEMBERED = 1024
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15.0
_ROOM_POLL_S = 0.25
_GANG_WAIT_S = 10.0
"""After this a gang is given back, since its other ranks may hold room that another one needs."""


class CacheFullError(Exception):
    """The image would fit in the cache, but not beside the entries that are in use."""


class Image(NamedTuple):
    root: Path
    defaults: Defaults


@dataclass
class _Known:
    """What the node has learnt about one job's image."""

    digest: str = ""
    needed_bytes: int = 0
    """The most room that its pull has asked for, so that it is not downloaded twice in vain."""
    failure: ImageError | OutageError | CacheFullError | None = None
    failed_at: float = 0


class Images:
    def __init__(self, settings: AgentSettings, pool: KeeperPool, identity: str) -> None:
        self.settings, self.pool, self.identity = settings, pool, identity
        self._known: OrderedDict[tuple[str, int], _Known] = OrderedDict()
        self._turns = weakref.WeakValueDictionary[tuple[str, int], asyncio.Lock]()

    async def get(self, fetcher: InputFetcher, limits: ResourceLimits, step: Step) -> Image:
        """Return the rank's image, pinned in the cache.

        Raise `ImageError`, `OutageError` or `CacheFullError`. A job's ranks take turns, so that
        one asks the registry and those that wait share its fate.
        """
        key, began_at = (fetcher.job.token, fetcher.job.revision), clock.now()
        async with self._turns.setdefault(key, asyncio.Lock()):
            self._known[key] = known = self._known.pop(key, None) or _Known()
            if len(self._known) > _JOBS_REMEMBERED:
                self._known.popitem(last=False)
            if known.failure and known.failed_at >= began_at:
                raise type(known.failure)(*known.failure.args)
            try:
                folder = await _Request(self, fetcher, limits, step).folder(known)
            except (ImageError, OutageError, CacheFullError) as error:
                known.failure, known.failed_at = type(error)(*error.args), clock.now()
                raise
        return Image(folder / puller.ROOT, await off_loop(puller.read_defaults, folder))


@dataclass
class _Request:
    """One rank's way to its image."""

    images: Images
    fetcher: InputFetcher
    limits: ResourceLimits
    step: Step

    async def folder(self, known: _Known) -> Path:
        fetcher, job = self.fetcher, self.fetcher.job
        if not known.digest:
            known.digest, login = await self._ask(None)
        if not known.digest:
            found = ImageName.parse(job.spec.image or "").digest
            if not (found and self._key(found) in fetcher.cache):
                found = await self._patiently(partial(self._resolve, login))
            known.digest, _ = await self._ask(found)  # Another node's may have come first.
        build = partial(self._pull, known, key := self._key(known.digest))
        get = partial(fetcher.cache.get, key, fetcher.task.key, build, fetcher.tenant)
        folder = await self._once_there_is_room(partial(self._patiently, get))
        fetcher.cache.add_alias(key, cache_alias(job.user, job.spec.image or ""))
        return folder

    def _key(self, digest: str) -> str:
        """The key has the user's number too, since a name may pass to a new user."""
        return self.fetcher.cache_key(_KIND, f"{self.fetcher.job.user_number}-{digest}")

    async def _ask(self, found: str | None) -> tuple[str, str]:
        """Return the job's digest, or "" if it has none yet, and the login to its registry."""
        from volery.runtime.sealing import unseal

        task, key = self.fetcher.task, secrets.token_hex(32)
        identity = self.images.identity
        asked = AskImage(token=task.token, rank=task.rank, identity=identity, key=key, digest=found)
        reply = await self.fetcher.link.ask(verbs.RANK_IMAGE, asked)
        if (opened := unseal(key, reply.sealed, task.token)) is None:
            raise VoleryError("unavailable", "the reply was not the scheduler's")
        digest, _, login = opened.decode().partition("\0")
        return digest, login

    async def _resolve(self, login: str) -> str:
        async with (tool := self._puller(login)).session():
            return await tool.resolve()

    async def _once_there_is_room(self, get: Callable[[], Awaitable[Path]]) -> Path:
        """A pull holds nothing while it waits, so two never wait for each other."""
        give_up_at = None
        while True:
            try:
                return await get()
            except CacheFullError as error:
                give_up_at = give_up_at or clock.now() + _GANG_WAIT_S
                if self.fetcher.claim.gang and clock.now() >= give_up_at:
                    raise
                self.fetcher.disk.written(self.fetcher.claim)
                self.step.detail = str(error)
                await asyncio.sleep(_ROOM_POLL_S)

    async def _pull(self, known: _Known, key: str, folder: Path) -> Unsealed:
        cache, disk, claim = self.fetcher.cache, self.fetcher.disk, self.fetcher.claim
        download, most = f"{key}/download", self.images.settings.cache_bytes

        async def reserve(size: int) -> None:
            known.needed_bytes = size = max(min(size, most), known.needed_bytes)
            if not await cache.reserve(key, size):
                cause = f"other tasks leave less of the node's `cache_size` of {Size(most)}"
                raise CacheFullError(f"it needs {Size(size)} or more, and {cause}")

        async def for_download(size: int) -> None:
            await reserve(size)
            await disk.take(claim, {download: Need(folder.parent, size)})

        async def for_files(size: int) -> None:
            await reserve(size + claim.needs[download].size)
            disk.written(claim, download)
            await disk.take(claim, {key: Need(folder.parent, size)})

        if known.needed_bytes:
            await reserve(0)
        _, login = await self._ask(None)
        async with (tool := self._puller(login)).session():
            size = await tool.pull(known.digest, folder, most, for_download, for_files)
        del claim.needs[download]
        return Unsealed(size)

    def _puller(self, login: str) -> puller.Puller:
        settings, fetcher = self.images.settings.images, self.fetcher
        if not settings.programs:  # The scheduler placed it before this agent was restarted.
            raise VoleryError("unavailable", "the node can no longer run images")
        name = ImageName.parse(fetcher.job.spec.image or "")
        return puller.Puller(
            name=name,
            login=login,
            tools=Tools(*settings.programs),
            is_insecure=name.registry in settings.insecure_registries,
            home=fetcher.claim.folder / layout.TMP / "pull",
            pool=self.images.pool,
            tenant=fetcher.tenant,
            rank_limits=self.limits,
            progress=self.step.on_progress,
        )

    async def _patiently(self, work: Callable[[], Awaitable[T]]) -> T:
        """Repeat the work while the registry is out, for up to the node's `registry_wait`."""
        wait_s, pause_s = self.images.settings.images.registry_wait_s, _FIRST_PAUSE_S
        give_up_at = None
        while True:
            try:
                return await work()
            except OutageError as error:
                give_up_at = give_up_at or clock.now() + wait_s
                if (left_s := give_up_at - clock.now()) <= 0:
                    cause = f"its registry failed for {format_seconds(wait_s)}: {error}"
                    raise OutageError(cause) from None
                self.step.detail = f"trying again after {error}"
                await asyncio.sleep(min(pause_s, left_s))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
