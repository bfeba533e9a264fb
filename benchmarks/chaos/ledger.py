"""A job whose every rank writes down when it ran, so that nobody need take Volery's word."""

from dataclasses import dataclass
from pathlib import Path

TICK_S = 0.1

# A time is read before it is written, so each line proves that its process ran at that moment.
# The child is bait: it leaves the session, ignores TERM, and ticks until it is killed.
_SCRIPT = rf"""
LC_ALL=C
exec 3>>"$1/$2.$VOLERY_TASK_ID.$VOLERY_ATTEMPT.$VOLERY_RANK.$$" 4<> <(:)
echo "start $EPOCHREALTIME $VOLERY_NODE $PPID" >&3
tick='echo "tick $EPOCHREALTIME" >&3; read -t {TICK_S} -u 4'
setsid bash -c "LC_ALL=C; trap '' TERM; while :; do $tick; done" &
for ((left = $3; left > 0; left--)); do eval "$tick"; done
echo "$2.$VOLERY_TASK_ID.$VOLERY_RANK"
echo "done $EPOCHREALTIME" >&3
"""


@dataclass(frozen=True)
class Ledger:
    """The life of one rank of one attempt. Times are Unix seconds."""

    job: str
    task: int
    attempt: int
    rank: int
    node: str
    keeper: int
    times: tuple[float, ...]
    done: bool

    @property
    def started_at(self) -> float:
        return self.times[0]

    def __str__(self) -> str:
        return f"{self.job}[{self.task}] attempt {self.attempt} rank {self.rank} on {self.node}"


def command(folder: Path, job: str, seconds: float) -> list[str]:
    return ["bash", "-c", _SCRIPT, "ledger", str(folder), job, str(round(seconds / TICK_S))]


def output_line(job: str, task: int, rank: int) -> str:
    """What a rank prints when it is done."""
    return f"{job}.{task}.{rank}"


def read_all(folder: Path, job: str = "*") -> list[Ledger]:
    return [ledger for path in sorted(folder.glob(f"{job}.*")) if (ledger := _read(path))]


def _read(path: Path) -> Ledger | None:
    rows = [line.split() for line in path.read_text().split("\n")[:-1]]
    if not rows:
        return None  # Killed between opening the file and its first line.
    job, task, attempt, rank, _pid = path.name.split(".")
    _, _, node, keeper = rows[0]
    return Ledger(
        job=job,
        task=int(task),
        attempt=int(attempt),
        rank=int(rank),
        node=node,
        keeper=int(keeper),
        times=tuple(sorted(float(row[1]) for row in rows)),
        done=any(row[0] == "done" for row in rows),
    )
