"""Uploads a rank's results to the store, and keeps on the node what the store cannot take yet.

During a store outage they wait indefinitely. If the store is full, the files that fit are stored at
once, and the rest wait while `Waiting` allows it. If it can never take them, or the wait is over,
they are set aside on the node and the task fails.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import structlog

from volery.errors import VoleryError
from volery.files.blobs import Blob, T, off_loop
from volery.files.direct import is_about_bucket
from volery.files.link import StoreLink
from volery.files.packing import SourceFile, pack, within_limits
from volery.files.transfer import upload
from volery.messages.files import BlobKind
from volery.messages.protocol import Cause, RankEnd
from volery.units import Size
from volery_services.agent.files import results
from volery_services.agent.files.saving import (
    OUTAGES,
    as_detail,
    as_volery_error,
    gather,
    with_note,
)

log = structlog.get_logger()

STORE_IS_AWAY = "the store does not answer; they are sent as soon as it does"

_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 15.0


class Waiting(Protocol):
    @property
    def is_evicted(self) -> bool:
        """Whether the agent is stopping and evicting its ranks."""

    def report(self, why: str, *, has_results: bool = False) -> None:
        """Show in the job's status why its files are waiting, and whether some are stored."""

    def may_wait_for_room(self) -> bool: ...


class ResultsUpload:
    """Uploads one rank's results. Run it within the rank's `Tenant.file_access`."""

    def __init__(
        self, link: StoreLink, folder: Path, rules: results.ResultRules | None, waiting: Waiting
    ) -> None:
        self.has_unstored_files = False
        """Whether the rank's folder holds results that were not stored."""
        self._link = link
        self._folder = folder
        self._rules = rules
        self._waiting = waiting
        self._has_results = False

    async def run(self, end: RankEnd) -> RankEnd:
        """Return the rank's end, changed to say what was stored and what could not be."""
        has_succeeded = end.cause is Cause.EXIT and not end.exit_code
        try:
            gathered = await gather(self._folder, self._rules)
            if note := await self._store(gathered, may_wait=has_succeeded):
                end, self.has_unstored_files = with_note(end, note), True
            if gathered.passed_over:
                remedy = "it left other results; name it with --results, or add --no-results"
                end = with_note(end, results.describe_loss(gathered.passed_over, remedy))
        except VoleryError as error:
            log.warning("could not store results", folder=str(self._folder), cause=error.message)
            cause = Cause.NODE_FAULT if error.code == "denied" else Cause.UNSTORED
            if error.code == "too_large" and self._waiting.is_evicted:
                cause = Cause.EVICTED
            end = _failed(end, cause, f"its results could not be stored: {error}")
            self.has_unstored_files = error.code != "denied"
        else:
            end = self._check_named(end, gathered.missing) if has_succeeded else end
        return end.model_copy(update={"has_results": self._has_results})

    async def _store(self, gathered: results.GatheredResults, may_wait: bool) -> str | None:
        """Store the results, and return a note on dropped unasked ones. Raise if others fail."""
        asked = results.merge_trees(gathered.own, gathered.named)

        async def with_some(unasked: list[SourceFile]) -> None:
            if files := results.merge_trees(gathered.own, [*gathered.named, *unasked]):
                is_for_calls = bool(self._rules and self._rules.is_for_calls)
                is_evictable = bool(unasked) and (is_for_calls or not asked)
                await self._upload(await self._pack(files), is_evictable)

        try:
            return await results.store_what_fits(gathered, with_some)
        except VoleryError as error:
            if error.code == "denied":
                raise
            rejection = error
        await self._store_the_smallest(asked)
        await self._wait_for_room(await off_loop(within_limits, asked), rejection, may_wait)
        left = [found.entry for found in gathered.unasked]
        return results.describe_loss(left, rejection.message) if left else None

    async def _store_the_smallest(self, asked: list[SourceFile]) -> None:
        async def store(some: list[SourceFile]) -> None:
            if any(found.entry.kind != "folder" for found in some):
                await self._upload(await self._pack(some))

        readable = await off_loop(lambda: list(filter(_is_readable, asked)))
        await results.store_what_fits(results.GatheredResults([], [], readable, [], []), store)

    async def _wait_for_room(
        self, files: list[SourceFile], rejection: VoleryError, may_wait: bool
    ) -> None:
        delay_s, blob = _FIRST_RETRY_S, None
        size = Size(sum(found.entry.size for found in files))
        while rejection.code == "too_large" and may_wait and self._waiting.may_wait_for_room():
            why = f"{size} of results wait for room: {rejection.message:.300}"
            self._waiting.report(why, has_results=self._has_results)
            await asyncio.sleep(delay_s)
            delay_s = min(1.5 * delay_s, _LONGEST_RETRY_S)
            try:
                return await self._upload(blob := blob or await self._pack(files))
            except VoleryError as error:
                rejection = error
        raise rejection

    async def _pack(self, files: list[SourceFile]) -> Blob:
        return await self._through_outages(partial(pack, files, self._link))

    async def _upload(self, blob: Blob, is_evictable: bool = False) -> None:
        send = partial(upload, self._link, blob, BlobKind.RESULTS, unasked=is_evictable)
        await self._through_outages(send)
        self._has_results = True

    async def _through_outages(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                with as_volery_error():
                    return await call()
            except VoleryError as error:
                if error.code not in OUTAGES:
                    raise
                why = away_because(error)
            self._waiting.report(why, has_results=self._has_results)
            await asyncio.sleep(_FIRST_RETRY_S)

    def _check_named(self, end: RankEnd, missing: list[str]) -> RankEnd:
        if not (missing and self._rules):
            return end
        detail = f"made no {missing[0]:.200}, which the job names as a result"
        if self._rules.is_alone:
            return _failed(end, Cause.UNSTORED, f"it {detail}")
        # In a gang, another rank may have made it.
        return with_note(end, f"rank 0 {detail}") if self._rules.is_first_rank else end


def away_because(error: VoleryError) -> str:
    """Say why files wait. The object store's errors name a cause that an admin can act on."""
    return error.message if is_about_bucket(error) else STORE_IS_AWAY


def _is_readable(found: SourceFile) -> bool:
    return found.entry.kind == "link" or os.access(found.source, os.R_OK, effective_ids=True)


def _failed(end: RankEnd, cause: Cause, detail: str) -> RankEnd:
    """Return the end with `detail` added. Only a successful rank takes on the new `cause`."""
    if end.cause is not Cause.EXIT or end.exit_code:
        cause = end.cause
        if before := end.detail or (end.exit_code and f"exited with code {end.exit_code}"):
            detail = f"{before}; {detail}"
    return end.model_copy(update={"cause": cause, "detail": as_detail(detail)})
