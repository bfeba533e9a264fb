"""A job that keeps a ledger of its own life, so that tests need not take Volery's word for it."""

from pathlib import Path
from typing import NamedTuple

from tests.support.waiting import eventually

_SCRIPT = """
while :; do
    echo "$VOLERY_ATTEMPT $VOLERY_NODE $$" >> "$1"
    [ -e "$1.finish" ] && exit 0
    sleep 0.1
done
"""


class Line(NamedTuple):
    attempt: int
    node: str
    pid: int


class Ledger:
    """All attempts append to one file, so the order of its lines is the order in time."""

    def __init__(self, path: Path):
        self.path = path
        self.command = ["sh", "-c", _SCRIPT, "ledger", str(path)]

    def lines(self):
        rows = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [Line(int(attempt), node, int(pid)) for attempt, node, pid in map(str.split, rows)]

    def wait_for(self, attempt):
        """The attempt's first line."""
        return eventually(lambda: next((x for x in self.lines() if x.attempt == attempt), None))

    def wait_for_more(self, lines=3):
        count = len(self.lines())
        eventually(lambda: len(self.lines()) >= count + lines)

    def finish(self):
        Path(f"{self.path}.finish").touch()

    def starts(self):
        return list(dict.fromkeys(self.lines()))

    def has_overlap(self):
        attempts = [line.attempt for line in self.lines()]
        return attempts != sorted(attempts)
