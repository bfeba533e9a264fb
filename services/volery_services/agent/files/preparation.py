"""Brings a rank's inputs and checkpoint to the node, and waits while the disk has no room."""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from volery.errors import VoleryError
from volery.files.blobs import off_loop
from volery.files.unpacking import remove
from volery.messages.protocol import Cause, RankEnd
from volery.units import Size
from volery_services.agent import layout
from volery_services.agent.files import projects, saving
from volery_services.agent.files.activity import Activity
from volery_services.agent.files.checkpoints import Checkpoints
from volery_services.agent.files.disk import GaveUpError, NoRoomError
from volery_services.agent.files.images import CacheFullError, Image
from volery_services.agent.files.inputs import InputFetcher
from volery_services.agent.files.room import Verdict
from volery_services.agent.files.stager import Stager
from volery_services.agent.images.tools import ImageError, OutageError
from volery_services.agent.keeper.launch import ResourceLimits

NOT_WRITTEN = "its folder could not be written"
NOT_RESTORED = "its checkpoint could not be restored"

_FULL_DISK_RETRIES = 3
_FILLED = (layout.SCRATCH, layout.VENV, layout.PARENTS, layout.CHECKPOINT)


class StagingError(Exception):
    def __init__(self, cause: Cause, detail: str, *, is_disk_full: bool = False) -> None:
        super().__init__(detail)
        self.end = RankEnd(cause=cause, detail=saving.as_detail(detail))
        self.is_disk_full = is_disk_full


@contextlib.contextmanager
def failing_as(failure: str, cause: Cause = Cause.UNSTARTABLE) -> Iterator[None]:
    """Turn errors into `StagingError`. Trouble with the store or the disk is the node's fault."""
    try:
        yield
    except VoleryError as error:
        is_nodes = error.code in ("unavailable", "internal", "denied")
        raise StagingError(Cause.NODE_FAULT if is_nodes else cause, f"{failure}: {error}") from None
    except OSError as error:
        cause = cause if error.errno == errno.ENAMETOOLONG else Cause.NODE_FAULT
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise StagingError(cause, f"{failure}: {error.strerror}", is_disk_full=is_full) from None


@dataclass
class Preparation:
    """Fills one rank's folders. Run it within the rank's `Tenant.file_access`."""

    stager: Stager
    fetcher: InputFetcher
    checkpoints: Checkpoints
    activity: Activity
    limits: ResourceLimits
    caches_files: bool = True
    """Whether the sent files go through the cache, which needs room for them twice."""
    image: Image | None = None

    async def run(self) -> tuple[dict[str, str], list[str]]:
        """Return the rank's variables and its folders for PATH, or raise `StagingError`."""
        retries = _FULL_DISK_RETRIES
        try:
            while True:
                try:
                    return await self._fetch()
                except NoRoomError:
                    pass
                except StagingError as error:
                    # A running task, or an install, can take room that nobody has reserved.
                    if not (error.is_disk_full and retries):
                        raise
                    retries -= 1
                    await self._give_up_room()
                    await self.stager.cache.empty()
                await self._give_up_room()
                await self._wait_for_room()
        finally:
            self.stager.disk.written(self.fetcher.claim)

    async def _fetch(self) -> tuple[dict[str, str], list[str]]:
        stager, fetcher, env, path = self.stager, self.fetcher, {}, []
        folder, spec, task = fetcher.claim.folder, fetcher.job.spec, fetcher.task
        if spec.image:  # It comes first, since its failure needs nothing else.
            self.image = await self._get_image(spec.image)
        with self._step("fetching its files", "its files could not be fetched"):
            if spec.files:
                scratch, is_cached = folder / layout.SCRATCH, self.caches_files
                await fetcher.copy_files(
                    spec.files, spec.file_attributes, scratch, is_cached=is_cached
                )
            if spec.inputs:
                await fetcher.write_inputs(folder / layout.SCRATCH)
            if spec.calls:
                env["VOLERY_CALLS"] = str(await fetcher.sent(spec.calls))
                env["VOLERY_CALL_SCRATCH"] = str(folder / layout.CALL_SCRATCH)
        if spec.has_environment:
            env["VIRTUAL_ENV"] = str(venv := folder / layout.VENV)
            env |= projects.task_variables(spec, venv)
            with self._step("installing its packages", "its packages could not be installed"):
                path = await fetcher.install(venv, stager.failed_installs, stager.pool, self.limits)
        if task.inherits:
            env["VOLERY_PARENTS_DIR"] = str(parents := folder / layout.PARENTS)
            failure = "its parents' results could not be fetched"
            with self._step("fetching its parents' results", failure):
                await fetcher.fetch_parent_results(parents)
        if task.checkpoint:
            unpack = partial(fetcher.unpack, folder=folder / layout.CHECKPOINT)
            with self._step("fetching its checkpoint", NOT_RESTORED, Cause.BAD_CHECKPOINT):
                await self.checkpoints.restore(task.checkpoint, unpack)
        if spec.secrets:
            with self._step("fetching its secrets", "its secrets could not be fetched"):
                env |= await fetcher.secrets(stager.identity)
        if spec.files and spec.files != spec.calls:
            fetcher.forget_sent(spec.files)
        return env, path

    async def _get_image(self, name: str) -> Image:
        failure = f"its image {name:.120} could not be pulled"
        try:
            with failing_as(failure), self.activity.step("pulling its image") as step:
                return await self.stager.images.get(self.fetcher, self.limits, step)
        except ImageError as error:
            raise StagingError(Cause.BAD_IMAGE, f"image {name:.120}: {error}") from None
        except CacheFullError as error:
            raise StagingError(Cause.RETURNED, f"image {name:.120}: {error}") from None
        except OutageError as error:
            raise StagingError(Cause.NODE_FAULT, f"{failure}: {error}") from None

    @contextlib.contextmanager
    def _step(self, label: str, failure: str, cause: Cause = Cause.UNSTARTABLE) -> Iterator[None]:
        with failing_as(failure, cause), self.activity.step(label):
            yield

    async def _give_up_room(self) -> None:
        claim = self.fetcher.claim
        with failing_as(NOT_WRITTEN):
            await off_loop(_empty_folders, claim.folder)
        self.stager.disk.written(claim)
        self.stager.cache.release(claim.rank)

    async def _wait_for_room(self) -> None:
        claim, spec = self.fetcher.claim, self.fetcher.job.spec
        try:
            with self._step(f"waiting for {Size(claim.size)} of room on the disk", NOT_WRITTEN):
                await self.stager.disk.wait(claim)
        except GaveUpError as error:
            if error.verdict is Verdict.GIVES_WAY:
                raise StagingError(Cause.RETURNED, str(error)) from None
            if not (self.caches_files and spec.files and spec.packages is None):
                raise StagingError(Cause.NODE_FAULT, str(error)) from None
            self.caches_files = False
            self.fetcher.forget_sent(spec.files)
            await self._wait_for_room()


def _empty_folders(folder: Path) -> None:
    for name in _FILLED:
        with contextlib.suppress(FileNotFoundError):
            for entry in os.listdir(folder / name):
                remove(folder / name / entry)
