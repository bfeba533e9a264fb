"""What a submitter is told about a job that is accepted, but may not do what they expect.

Notices go to the logger `volery`, which Python prints on stderr unless it is told otherwise.
"""

import logging
import re
from collections.abc import Iterator, Sequence

from volery.messages.stored_job import JobFields

log = logging.getLogger("volery")

INDEX_REMEDY = "--env UV_INDEX_STRATEGY=unsafe-best-match"

_DIRECTIVE = re.compile(r"^#(?:SBATCH|PBS|BSUB|\$)[ \t]+-.*", re.MULTILINE)
_EXTRA_INDEX = re.compile(r"^[ \t]*--extra-index-url\b", re.MULTILINE)
_OUR_DESCRIPTOR = re.compile(r"(/dev|/proc/self)/fd/\d\d+")
_NAMED = re.compile(r"(?<!\$)\{(task|line)\}")
_SHOWN = 8


def about_command(job: JobFields) -> Iterator[str]:
    if ours := [word for word in job.command if _OUR_DESCRIPTOR.fullmatch(word)]:
        yield f"{ours[0]} is open only in this process; put `<(...)` inside the job, in `bash -c`"
    texts = ("" if job.script_path else job.script or "", *job.env.values())
    if job.is_array and any(map(_NAMED.search, texts)):
        yield "only arguments get {task} and {line}; read $VOLERY_TASK_ID or $VOLERY_ENTRY instead"
    if lines := [line.strip()[:80] for line in _DIRECTIVE.findall(job.script or "")]:
        yield f"these lines are ignored, so give their options as flags: {_some(lines)}"


def about_packages(job: JobFields) -> Iterator[str]:
    if _EXTRA_INDEX.search(job.packages or "") and "UV_INDEX_STRATEGY" not in job.env:
        yield (
            "with --extra-index-url, each package comes from the first index that has it, extra "
            "ones first, while pip takes the highest version from any; "
            f"if you trust every index, {INDEX_REMEDY} does as pip does"
        )


def secrets_left_behind(paths: Sequence[str]) -> None:
    if paths:
        log.warning("not sent, as secrets may be in %s; to send one, name it", _some(paths))


def links_left_dangling(paths: Sequence[str]) -> None:
    if paths:
        log.warning("what %s leads to is not sent; to send it, name the link", _some(paths))


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more
