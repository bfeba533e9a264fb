"""Decides how saved output joins the output that a stream already has. It does not use the bus.

A subject must end up with its saved messages in order, followed by any others that it has. The
stream may hold none of the saved ones, all of them, their beginning after an interrupted restore,
or only what a running task printed after the store was lost. Messages can only be appended, so in
the last case the present ones have to move behind the saved ones.
"""

import hashlib
import sqlite3
from collections.abc import Iterator

_TABLES = """
CREATE TABLE unmatched (subject, sequence, digest, PRIMARY KEY (subject, sequence)) WITHOUT ROWID;
CREATE TABLE appended (subject, digest, PRIMARY KEY (subject, digest)) WITHOUT ROWID;
"""
_DISPLACED = "FROM unmatched WHERE subject IN (SELECT subject FROM appended)"


class OutputMerge:
    """Call `note_present` for all stored messages, then `must_append` for all saved ones."""

    def __init__(self) -> None:
        self._index = sqlite3.connect("")
        self._index.executescript(_TABLES)

    def close(self) -> None:
        self._index.close()

    def note_present(self, sequence: int, subject: str, payload: bytes) -> None:
        row = (subject, sequence, _digest(payload))
        self._index.execute("INSERT INTO unmatched VALUES (?, ?, ?)", row)

    def must_append(self, subject: str, payload: bytes) -> bool:
        """Take the next saved message, and return whether it must be appended to the stream."""
        run = self._index.execute
        query = "SELECT sequence, digest FROM unmatched WHERE subject = ? ORDER BY sequence LIMIT 1"
        if not (first := run(query, (subject,)).fetchone()):
            return True
        digest = _digest(payload)
        has_diverged = run("SELECT 1 FROM appended WHERE subject = ?", (subject,)).fetchone()
        if digest == first[1] and not has_diverged:
            run("DELETE FROM unmatched WHERE subject = ? AND sequence = ?", (subject, first[0]))
            return False
        run("INSERT OR IGNORE INTO appended VALUES (?, ?)", (subject, digest))
        return True

    def to_copy(self) -> Iterator[int]:
        """Yield the sequences of the messages to append again, once the saved ones are stored."""
        query = f"""
            SELECT min(sequence) AS first {_DISPLACED} AND NOT EXISTS (
                SELECT 1 FROM appended
                WHERE appended.subject = unmatched.subject AND appended.digest = unmatched.digest
            )
            GROUP BY subject, digest ORDER BY first
        """
        return (sequence for (sequence,) in self._index.execute(query))

    def to_remove(self) -> Iterator[int]:
        """Yield the sequences of the moved messages, to remove once their copies are stored."""
        # The newest goes first, so that an interruption leaves the rest in their original order.
        query = f"SELECT sequence {_DISPLACED} ORDER BY sequence DESC"
        return (sequence for (sequence,) in self._index.execute(query))


def _digest(payload: bytes) -> bytes:
    return hashlib.sha256(payload).digest()[:16]
