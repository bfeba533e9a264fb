"""Lays out what a rank needs in its folder: files, packages, calls and its parents' results."""

from functools import partial
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery.files.attributes import apply_attributes
from volery.files.blobs import off_loop
from volery.files.fetching import fetch
from volery.files.link import StoreLink
from volery.files.listing import damaged, decode_listing
from volery.files.packing import everything_in
from volery.files.transfer import Download
from volery.files.unpacking import unpack
from volery.messages import verbs
from volery.messages.files import BlobKind, ForRank
from volery.messages.protocol import Assignment, JobDescriptor
from volery.runtime import clock
from volery_services.agent.files import packages, trees
from volery_services.agent.files.cache import Build, Cache
from volery_services.agent.isolation.tenant import Tenant
from volery_services.agent.pool.helper_commands import Share
from volery_services.agent.pool.keeper_pool import Pool

_REMEMBER_S = 30.0
_LISTING = "listing"

FailedInstalls = dict[tuple[str, str], tuple[VoleryError, float]]
"""By job and recipe, with the time. It spares an array a failed install for each of its tasks."""


class Supplies:
    """Keys in the cache name the user, so that knowing a hash gives nobody another's files."""

    def __init__(
        self,
        cache: Cache,
        link: StoreLink,
        assignment: Assignment,
        brief: JobDescriptor,
        tenant: Tenant,
    ) -> None:
        self._cache = cache
        self._link = link
        self._assignment = assignment
        self._brief = brief
        self._tenant = tenant

    async def sent(self, digest: str) -> Path:
        async def download(folder: Path) -> None:
            blob = await Download.open(self._link, BlobKind.SENT, digest, digest)
            await self._cache.make_room(blob.size)
            await unpack(blob.chunks(), folder)

        return await self._cached(BlobKind.SENT, digest, download)

    async def copy_files(self, digest: str, attributes: str | None, scratch: Path) -> None:
        await trees.copy(await self.sent(digest), scratch)
        if attributes:
            await off_loop(_apply_listing, await self._listing(attributes), scratch)

    async def install(
        self, venv: Path, failed: FailedInstalls, pool: Pool, share: Share
    ) -> list[str]:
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
                await recipe.build(folder, pool, self._tenant, share)
            except VoleryError as error:
                failed[attempt] = error, clock.now()
                raise

        shared = await self._cached("packages", recipe.digest, build)
        await off_loop(packages.overlay, shared, venv)
        return packages.programs_of(shared, venv)

    async def inherit(self, folder: Path) -> None:
        """The tasks of an array share one read-only copy, or N of them would copy N results."""
        link, spec = self._link, self._brief.spec
        for parent in (await link.ask(verbs.PARENTS, link.request(ForRank))).parents:
            place = folder / str(parent.id)
            bring = partial(fetch, link, parent.id, for_dependant=True)
            if parent.version is None:
                await bring(place, task=self._assignment.task)
            elif spec.is_array or spec.rank_count > 1:
                shared = await self._cached(BlobKind.RESULTS, parent.version, bring)
                await off_loop(place.symlink_to, shared)
            else:
                await bring(place)

    async def _listing(self, digest: str) -> Path:
        async def download(folder: Path) -> None:
            blob = await Download.open(self._link, BlobKind.SENT, digest, digest)
            if blob.size > limits.LISTING_BYTES:
                raise damaged("its list of files has no end")
            listing = b"".join([chunk async for chunk in blob.chunks()])
            await off_loop((folder / _LISTING).write_bytes, listing)

        return await self._cached(_LISTING, digest, download) / _LISTING

    async def _cached(self, kind: str, name: str, build: Build) -> Path:
        """A user's account can change, and what the old one owns is then of no use."""
        owner = ids[0] if (ids := self._tenant.ids) else "walled" if self._tenant.cache else "agent"
        key = f"{kind}/{self._brief.user}/{owner}/{name}"
        return await self._cache.get(key, self._assignment.key, build, self._tenant)


def _apply_listing(listing: Path, scratch: Path) -> None:
    """It came apart from the files, so only entries that match one of them are believed."""
    kinds = {found.entry.path: found.entry.kind for found in everything_in(scratch)}
    entries = decode_listing(listing.read_bytes())
    apply_attributes((entry for entry in entries if kinds.get(entry.path) == entry.kind), scratch)
