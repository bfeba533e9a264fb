"""Lays out what a rank needs in its folder: files, packages, calls and its parents' results."""

from functools import partial
from pathlib import Path

from volery.errors import VoleryError
from volery.files.fetching import fetch
from volery.files.link import StoreLink
from volery.files.messages import ForRank, Kind, Parents
from volery.files.transfer import Download
from volery.files.unpacking import unpack
from volery.protocol import Assignment, Brief
from volery.runtime import clock
from volery_services.agent.files import packages, trees
from volery_services.agent.files.cache import Cache

_REMEMBER_S = 30.0

FailedInstalls = dict[tuple[str, str], tuple[VoleryError, float]]
"""By job and recipe, with the time. It spares an array a failed install for each of its tasks."""


class Supplies:
    """Keys in the cache name the user, so that knowing a hash gives nobody another's files."""

    def __init__(self, cache: Cache, link: StoreLink, assignment: Assignment, brief: Brief) -> None:
        self._cache = cache
        self._link = link
        self._assignment = assignment
        self._brief = brief

    async def sent(self, digest: str) -> Path:
        async def download(folder: Path) -> None:
            parcel = await Download.open(self._link, Kind.SENT, digest, digest)
            await self._cache.make_room(parcel.size)
            await unpack(parcel.chunks(), folder)

        return await self._cache.get(self._key(Kind.SENT, digest), self._assignment.key, download)

    async def copy_files(self, digest: str, scratch: Path) -> None:
        await trees.copy(await self.sent(digest), scratch)

    async def install(self, venv: Path, failed: FailedInstalls) -> list[str]:
        """Return the folders of its programs."""
        spec = self._brief.spec
        recipe = packages.Recipe(spec, await self.sent(spec.files) if spec.files else None)
        attempt = self._brief.token, recipe.digest

        async def build(folder: Path) -> None:
            for old in [key for key, (_, at) in failed.items() if clock.now() - at > _REMEMBER_S]:
                del failed[old]
            if attempt in failed and self._assignment.attempt == 1:
                raise VoleryError(*failed[attempt][0].args)
            try:
                await recipe.build(folder)
            except VoleryError as error:
                failed[attempt] = error, clock.now()
                raise

        key = self._key("packages", recipe.digest)
        shared = await self._cache.get(key, self._assignment.key, build)
        packages.overlay(shared, venv)
        return packages.programs_of(shared, venv)

    async def inherit(self, folder: Path) -> None:
        """The tasks of an array share one read-only copy, or N of them would copy N results."""
        link, spec = self._link, self._brief.spec
        for parent in (await link.ask("parents", link.request(ForRank), Parents)).parents:
            place = folder / str(parent.id)
            bring = partial(fetch, link, parent.id, for_dependant=True)
            if parent.version is None:
                await bring(place, task=self._assignment.task)
            elif spec.is_array or spec.rank_count > 1:
                key = self._key(Kind.RESULTS, parent.version)
                place.symlink_to(await self._cache.get(key, self._assignment.key, bring))
            else:
                await bring(place)

    def _key(self, kind: str, name: str) -> str:
        return f"{kind}/{self._brief.user}/{name}"
