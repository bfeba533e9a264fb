"""Saves what a rank has made: its results when it ends, and its checkpoints when it commits.

Call these within the rank's `at_work`, so that its files are read with its own rights.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import structlog

from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.files.listing import Entry
from volery.files.messages import Kind
from volery.files.packing import Found, everything_in, pack
from volery.files.parcels import off_loop, working_in
from volery.files.transfer import upload
from volery.protocol import DETAIL_CHARACTERS, NOTES, Cause, RankEnd
from volery_services.agent import layout
from volery_services.agent.files import checkpoints, results
from volery_services.agent.files.checkpoints import InFolder, InStore
from volery_services.agent.slot import open_privately

log = structlog.get_logger()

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


async def store_results(
    link: StoreLink, folder: Path, rules: results.Rules | None, end: RankEnd
) -> RankEnd:
    """Return the rank's end, changed to say what was stored and what could not be."""
    gathered = None

    async def store(unasked: list[Found]) -> None:
        nonlocal end
        assert gathered
        if files := results.side_by_side(gathered.own, [*gathered.named, *unasked]):
            gives_way = bool(
                unasked and rules and (rules.is_for_calls or len(files) == len(unasked))
            )
            with as_refusal():
                await upload(link, await pack(files), Kind.RESULTS, unasked=gives_way)
            end = end.model_copy(update={"has_results": True})

    try:
        gathered = await _gather(folder, rules)
        if note := await results.store_what_fits(gathered, store):
            end = with_note(end, note)
        if gathered.passed_over:
            remedy = "it left other results; name it with --results, or add --no-results"
            end = with_note(end, results.describe_loss(gathered.passed_over, remedy))
    except VoleryError as error:
        log.warning("could not store results", rank=link.identity, cause=error.message)
        if gathered and not (gathered.own or gathered.named):
            lost = [found.entry for found in gathered.unasked]
            end = with_note(end, results.describe_loss(lost, error.message))
        else:
            cause = Cause.LOST if error.code in OUR_FAULTS else Cause.UNSTORED
            return _failed(end, cause, f"its results could not be stored: {error}")
    if gathered.missing and rules and end.cause is Cause.EXIT and not end.exit_code:
        detail = f"made no {gathered.missing[0]:.200}, which the job names as a result"
        if rules.is_alone:
            return _failed(end, Cause.UNSTORED, f"it {detail}")
        if rules.is_first_rank:  # Another rank may have made it.
            return with_note(end, f"rank 0 {detail}")
    return end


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
        gathered = await _gather(folder, rules)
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


async def _gather(folder: Path, rules: results.Rules | None) -> results.Gathered:
    with as_refusal():
        baseline: results.Baseline = {}
        if rules and rules.keeps_changes:
            with working_in(None):
                baseline = await off_loop(results.read_baseline, folder)
        return await off_loop(results.gather, folder, rules, baseline)


def _failed(end: RankEnd, cause: Cause, detail: str) -> RankEnd:
    """A rank that had completed now fails. Any other keeps its cause, and says this too."""
    if end.cause is not Cause.EXIT or end.exit_code:
        cause = end.cause
        if before := end.detail or (end.exit_code and f"exited with code {end.exit_code}"):
            detail = f"{before}; {detail}"
    return end.model_copy(update={"cause": cause, "detail": fitted(detail)})
