"""Remembers in a local file how far the log has come, in order to notice when it loses data.

nats-server reacts to damaged files by dropping messages or whole streams. Without this mark, the
remainder would look like the whole log, and a lost log like an empty queue.

A scheduler whose home is temporary, as in a pod, has no mark. It is given `VOLERY_REQUIRE_LOG`, and
then never creates a log by itself.
"""

import contextlib
import os
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from volery.errors import VoleryError
from volery_services.scheduler.core import HighWaterMark
from volery_services.scheduler.state.cluster import Head

_MARK = TypeAdapter(HighWaterMark)
_WIDTH = 128
_REMEDY = "run `volery restore`, or `volery bootstrap` to start with no jobs"


class LogRequired(VoleryError):
    """The log is empty and `VOLERY_REQUIRE_LOG` is set, so the scheduler must wait for one."""


class HighWaterMarkFile:
    def __init__(self, home: Path) -> None:
        path = home / "log-witness.json"
        self._requires_log = os.environ.get("VOLERY_REQUIRE_LOG", "") not in ("", "0")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)

    def close(self) -> None:
        os.close(self._file)

    def read(self) -> HighWaterMark:
        """Return the mark. Read it before the log, as another scheduler may be writing both."""
        try:
            return _MARK.validate_json(os.pread(self._file, _WIDTH, 0))
        except ValidationError:
            return HighWaterMark()

    def check(self, seen: HighWaterMark, head: Head) -> None:
        """Raise if the log is empty although it is required, or is known to have had batches."""
        if self._requires_log and not head.position:
            cause = "the log is empty, so this cluster is new or has lost its store"
            raise LogRequired("unavailable", f"{cause}; {_REMEDY}")
        if seen.position and not head.position:
            cause = f"it had reached job {seen.last_job}, and is now empty"
            raise VoleryError("damaged", f"the scheduler's log is gone: {cause}; {_REMEDY}")

    def note(self, head: Head) -> None:
        text = _MARK.dump_json(HighWaterMark(head.lineage, head.position, head.last_job))
        with contextlib.suppress(OSError):  # The log's own writes report a full disk.
            os.pwrite(self._file, text.ljust(_WIDTH), 0)
