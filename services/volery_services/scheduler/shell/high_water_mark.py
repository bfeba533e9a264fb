"""A note of how far the log has come, kept outside JetStream.

nats-server answers damage to its files by dropping messages or whole streams. Without a witness,
what remained would pass for the whole log, and a lost log for an empty queue.

A scheduler whose home does not outlast it, as in a pod, has no note to go by. It is given
`VOLERY_REQUIRE_LOG`, and then never begins a log by itself.
"""

import contextlib
import os
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from volery.errors import VoleryError
from volery_services.scheduler.core import Sighting
from volery_services.scheduler.state.cluster import Head

_SIGHTING = TypeAdapter(Sighting)
_WIDTH = 128

NO_LOG = (
    "the log is empty, so this cluster is new or has lost its store; run `volery restore`, "
    "or `volery bootstrap` to start with no jobs"
)


class Witness:
    def __init__(self, home: Path) -> None:
        path = home / "log-witness.json"
        self._requires_log = os.environ.get("VOLERY_REQUIRE_LOG", "") not in ("", "0")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)

    def close(self) -> None:
        os.close(self._file)

    def read(self) -> Sighting:
        """Read this before the log, since another scheduler here may be writing to both."""
        try:
            return _SIGHTING.validate_json(os.pread(self._file, _WIDTH, 0))
        except ValidationError:
            return Sighting()

    def check(self, seen: Sighting, head: Head) -> None:
        """Raise if the log is empty and should not be. `unavailable` means: wait for one."""
        if self._requires_log and not head.position:
            raise VoleryError("unavailable", NO_LOG)
        if seen.position and not head.position:
            raise VoleryError(
                "damaged",
                f"the scheduler's log is gone: it had reached job {seen.last_job}, and is now "
                "empty; run `volery restore`, or `volery bootstrap` to start with no jobs",
            )

    def note(self, head: Head) -> None:
        text = _SIGHTING.dump_json(Sighting(head.lineage, head.position, head.last_job))
        with contextlib.suppress(OSError):  # A full disk shows where it matters, in the log.
            os.pwrite(self._file, text.ljust(_WIDTH), 0)
