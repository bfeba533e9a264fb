"""Collects a rank's files, and saves them as a checkpoint when the rank commits.

Call these functions within `Tenant.file_access`, so that files are read with the rank's rights.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from volery.errors import VoleryError
from volery.files.blobs import off_loop, working_in
from volery.files.listing import Entry
from volery.files.packing import SourceFile, everything_in
from volery.messages.protocol import DETAIL_CHARACTERS, NOTES, RankEnd
from volery_services.agent import layout
from volery_services.agent.files import checkpoints, results
from volery_services.agent.pool.keeper_handle import open_privately

_TRIES = 3


async def record_baseline(folder: Path) -> None:
    """Record the scratch folder's contents before the start, in a file that survives a restart."""

    def write(baseline: bytes) -> None:
        with open(folder / layout.BASELINE, "wb", opener=open_privately) as file:
            file.write(baseline)

    baseline = await off_loop(results.baseline_of, folder / layout.SCRATCH)
    with working_in(None):
        await off_loop(write, baseline)


async def save_checkpoint(
    place: checkpoints.Checkpoints,
    number: int,
    folder: Path,
    rules: results.ResultRules | None,
    lacks_results: bool,
) -> None:
    """Commit the checkpoint folder, together with the results that the rank has so far."""

    async def commit(unasked: list[SourceFile]) -> None:
        in_scratch = [*(gathered.named if rules and rules.is_temporary else ()), *unasked]
        extras = results.under_folder(checkpoints.RESULTS, gathered.own)
        extras += results.under_folder(checkpoints.START_FOLDER, in_scratch)
        if lacks_results or gathered.unreadable or len(unasked) < len(gathered.unasked):
            extras.append(SourceFile(Entry(checkpoints.LEFT_OUT, "file"), ""))
        else:  # A sent file that was renamed must not come back under its old name too.
            removed = results.as_empty_files(gathered.removed)
            extras += results.under_folder(checkpoints.REMOVED, removed)
        size = sum(found.entry.size for found in unasked)
        with as_volery_error():
            own = await off_loop(list[SourceFile], everything_in(folder / layout.CHECKPOINT))
            await place.commit(
                [*own, *extras], number, checkpoints.CheckpointedResults(bool(extras), size)
            )

    for tries_left in reversed(range(_TRIES)):
        gathered = await gather(folder, rules)
        try:
            await results.store_what_fits(gathered, commit, may_retry=bool(tries_left))
        except VoleryError as error:
            # The rank may keep writing results during a commit, so retry if one changed.
            if not tries_left or error.code not in ("conflict", "invalid"):
                raise
        else:
            return


def with_note(end: RankEnd, note: str) -> RankEnd:
    return end.model_copy(update={"notes": (*end.notes, as_detail(note))[:NOTES]})


@contextlib.contextmanager
def as_volery_error() -> Iterator[None]:
    """Turn an `OSError` into a `VoleryError`, and make either message fit in a rank's end."""
    try:
        yield
    except OSError as error:
        name = f"{os.path.basename(error.filename)}: " if error.filename else ""
        raise VoleryError("invalid", as_detail(f"{name}{error.strerror}")) from None
    except VoleryError as error:
        raise VoleryError(error.code, as_detail(error.message)) from None


def as_detail(detail: str) -> str:
    """Make the text valid UTF-8, which a file name need not be, and cut it to fit a report."""
    return detail.encode(errors="backslashreplace").decode()[:DETAIL_CHARACTERS]


async def gather(folder: Path, rules: results.ResultRules | None) -> results.GatheredResults:
    with as_volery_error():
        baseline: results.Baseline = {}
        if rules and rules.keeps_changes:
            with working_in(None):
                baseline = await off_loop(results.read_baseline, folder)
        return await off_loop(results.gather, folder, rules, baseline)
