"""What is kept of a job's tasks when they are not running: a few packed bytes for each."""

import base64
import struct
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import PlainSerializer, PlainValidator

from volery.status import JobState

_ROW = struct.Struct("<HI8sQ")
_DISTINCT_ENDINGS = 1000

_Packed = Annotated[
    bytearray,
    PlainValidator(lambda text: bytearray(base64.b64decode(text))),
    PlainSerializer(lambda rows: base64.b64encode(rows).decode(), str),
]


class Ending(NamedTuple):
    state: JobState
    reason: str
    exit_code: int | None = None


class Row(NamedTuple):
    """A task's last finished attempt, and its ending if it has one."""

    ending: Ending | None
    attempt: int
    token: str
    output_bytes: int


_UNTOUCHED = Row(None, 0, "", 0)


@dataclass(slots=True)
class TaskTable:
    """Rows by position in the array. Tasks past the last row have never finished an attempt."""

    rows: _Packed = field(default_factory=bytearray)
    endings: list[Ending] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """How many tasks have each of `endings`."""
    ended: int = 0

    def __len__(self) -> int:
        return len(self.rows) // _ROW.size

    def __getitem__(self, position: int) -> Row:
        if position >= len(self):
            return _UNTOUCHED
        ending, attempt, token, output_bytes = _ROW.unpack_from(self.rows, position * _ROW.size)
        return Row(self.endings[ending - 1] if ending else None, attempt, token.hex(), output_bytes)

    def write(self, position: int, row: Row) -> None:
        """Set the row of a task that had no ending so far."""
        self.rows.extend(bytes(max(0, position + 1 - len(self)) * _ROW.size))
        ending = self._count(row.ending) if row.ending else 0
        fields = (ending, row.attempt, bytes.fromhex(row.token), row.output_bytes)
        _ROW.pack_into(self.rows, position * _ROW.size, *fields)

    def _count(self, ending: Ending) -> int:
        if len(self.endings) >= _DISTINCT_ENDINGS and ending not in self.endings:
            ending = Ending(ending.state, "other causes")
        if ending not in self.endings:
            self.endings.append(ending)
            self.counts.append(0)
        at = self.endings.index(ending)
        self.counts[at] += 1
        self.ended += 1
        return at + 1
