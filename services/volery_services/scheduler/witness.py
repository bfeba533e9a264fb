"""A note of how far the log has come, kept outside JetStream.

nats-server answers damage to its files by dropping messages or whole streams. Without a witness,
what remained would pass for the whole log, and a lost log for an empty queue.
"""

import contextlib
import os
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from volery.errors import VoleryError
from volery_services.scheduler.core import Sighting
from volery_services.scheduler.state import Head

_SIGHTING = TypeAdapter(Sighting)
_WIDTH = 128


class Witness:
    def __init__(self, home: Path) -> None:
        self._path = home / "log-witness.json"
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)

    def close(self) -> None:
        os.close(self._file)

    def read(self) -> Sighting:
        """Read this before the log, since another scheduler here may be writing to both."""
        try:
            return _SIGHTING.validate_json(os.pread(self._file, _WIDTH, 0))
        except ValidationError:
            return Sighting()

    def check(self, seen: Sighting, head: Head) -> None:
        if seen.position and not head.position:
            raise VoleryError(
                "damaged",
                f"the scheduler's log is gone: it had reached job {seen.last_job}, and is now "
                f"empty; run `volery restore`, or delete {self._path} to start with no jobs",
            )

    def note(self, head: Head) -> None:
        text = _SIGHTING.dump_json(Sighting(head.lineage, head.position, head.last_job))
        with contextlib.suppress(OSError):  # A full disk shows where it matters, in the log.
            os.pwrite(self._file, text.ljust(_WIDTH), 0)
