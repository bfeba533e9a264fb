"""Collects a rank's files for its results and checkpoints, and words what goes wrong.

Call these functions within `Tenant.file_access`, so that files are read with the rank's rights.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from volery.errors import VoleryError
from volery.files.blobs import off_loop, working_in
from volery.messages.protocol import DETAIL_CHARACTERS, NOTES, RankEnd
from volery_services.agent import layout
from volery_services.agent.files import results
from volery_services.agent.pool.keeper_handle import open_privately

OUTAGES = ("unavailable", "internal", "rate_limited")
"""The codes of errors that pass if the request is sent again for long enough."""


async def record_baseline(folder: Path) -> None:
    """Record the scratch folder's contents before the start, in a file that survives a restart."""

    def write(baseline: bytes) -> None:
        with open(folder / layout.BASELINE, "wb", opener=open_privately) as file:
            file.write(baseline)

    baseline = await off_loop(results.baseline_of, folder / layout.SCRATCH)
    with working_in(None):
        await off_loop(write, baseline)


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
