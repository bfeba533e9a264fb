"""Reads what a rank has made, and saves it as a checkpoint when the rank commits.

Call these within the rank's `at_work`, so that its files are read with its own rights.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from volery.errors import VoleryError
from volery.files.blobs import off_loop, working_in
from volery.files.listing import Entry
from volery.files.packing import Found, everything_in
from volery.messages.protocol import DETAIL_CHARACTERS, NOTES, RankEnd
from volery_services.agent.files import checkpoints, results
from volery_services.agent.files.checkpoints import InFolder, InStore
from volery_services.agent.pool import layout
from volery_services.agent.pool.keeper_handle import open_privately

OUR_FAULTS = ("unavailable", "internal", "denied")
"""Errors that are the cluster's doing and not the job's."""

_TRIES = 3


async def record_baseline(folder: Path) -> None:
    """Note what the scratch folder holds before the rank starts, in a file for a later agent."""

    def write(baseline: bytes) -> None:
        with open(folder / layout.BASELINE, "wb", opener=open_privately) as file:
            file.write(baseline)

    baseline = await off_loop(results.baseline_of, folder / layout.SCRATCH)
    with working_in(None):
        await off_loop(write, baseline)


async def save_checkpoint(
    place: InStore | InFolder,
    number: int,
    folder: Path,
    rules: results.Rules | None,
    lacks_results: bool,
) -> None:
    """Commit the checkpoint folder, together with the results that the rank has so far."""

    async def commit(unasked: list[Found]) -> None:
        in_scratch = [*(gathered.named if rules and rules.is_temporary else ()), *unasked]
        extras = results.below(checkpoints.RESULTS, gathered.own)
        extras += results.below(checkpoints.START_FOLDER, in_scratch)
        if lacks_results or gathered.unreadable or len(unasked) < len(gathered.unasked):
            extras.append(Found(Entry(checkpoints.LEFT_OUT, "file"), ""))
        else:  # A sent file that was renamed must not come back under its old name too.
            extras += results.below(checkpoints.REMOVED, results.as_empty_files(gathered.removed))
        size = sum(found.entry.size for found in unasked)
        with as_refusal():
            own = await off_loop(list[Found], everything_in(folder / layout.CHECKPOINT))
            await place.commit([*own, *extras], number, checkpoints.Extras(bool(extras), size))

    for tries_left in reversed(range(_TRIES)):
        gathered = await gather(folder, rules)
        try:
            await results.store_what_fits(gathered, commit, may_retry=bool(tries_left))
        except VoleryError as error:
            # The rank leaves only its checkpoint folder alone, so a result may have changed.
            if not tries_left or error.code not in ("conflict", "invalid"):
                raise
        else:
            return


def with_note(end: RankEnd, note: str) -> RankEnd:
    return end.model_copy(update={"notes": (*end.notes, fitted(note))[:NOTES]})


@contextlib.contextmanager
def as_refusal() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = f"{os.path.basename(error.filename)}: " if error.filename else ""
        raise VoleryError("invalid", fitted(f"{name}{error.strerror}")) from None
    except VoleryError as error:
        raise VoleryError(error.code, fitted(error.message)) from None


def fitted(detail: str) -> str:
    """A file's name need not be valid UTF-8, but a message must be."""
    return detail.encode(errors="backslashreplace").decode()[:DETAIL_CHARACTERS]


async def gather(folder: Path, rules: results.Rules | None) -> results.Gathered:
    with as_refusal():
        baseline: results.Baseline = {}
        if rules and rules.keeps_changes:
            with working_in(None):
                baseline = await off_loop(results.read_baseline, folder)
        return await off_loop(results.gather, folder, rules, baseline)
