"""A job whose every rank writes down when it ran, so that nobody need take Volery's word."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.contents import BASH_FUNCTION

TICK_S = 0.1

_RESTORED = "restored"

# A time is read before it is written, so each line proves that its process ran at that moment.
# The child is bait: it leaves the session, ignores TERM, and ticks until it is killed.
_SCRIPT = rf"""
LC_ALL=C
{BASH_FUNCTION}
rank=$2.$VOLERY_TASK_ID.$VOLERY_ATTEMPT.$VOLERY_RANK
exec 3>>"$1/$rank.$$" 4<> <(:)
echo "start $EPOCHREALTIME $VOLERY_NODE $PPID" >&3
tick='echo "tick $EPOCHREALTIME" >&3; read -t {TICK_S} -u 4'
setsid bash -c "LC_ALL=C; trap '' TERM; while :; do $tick; done" &
if (($5)); then
    cp -r "$VOLERY_CHECKPOINT_DIR" "$1/{_RESTORED}/$rank.$$" && echo "resumed $EPOCHREALTIME" >&3
fi
for ((step = 1; step <= $5; step++)); do
    for ((left = $3 / ($5 + 1); left > 0; left--)); do eval "$tick"; done
    contents "$rank.$step" "$4" >"$VOLERY_CHECKPOINT_DIR/rank-$VOLERY_RANK" || exit
    until "$VOLERY_PYTHON" -m volery_services checkpoint; do sleep 1; done
    echo "committed $EPOCHREALTIME" >&3
done
for ((left = $3 / ($5 + 1); left > 0; left--)); do eval "$tick"; done
if (($4)); then contents "$rank.0" "$4" >"$VOLERY_RESULTS_DIR/rank-$VOLERY_RANK" || exit; fi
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
    commits: int = 0
    """How many of its checkpoints Volery has confirmed."""
    resumed_from: dict[str, bytes] | None = None
    """The files in its checkpoint folder at its start, if it lived to copy them."""

    @property
    def started_at(self) -> float:
        return self.times[0]

    def __str__(self) -> str:
        return f"{self.job}[{self.task}] attempt {self.attempt} rank {self.rank} on {self.node}"


def command(folder: Path, job: str, seconds: float, lines: int = 0, commits: int = 0) -> list[str]:
    """Each rank makes `commits` checkpoints and then a result, all of `lines` lines."""
    (folder / _RESTORED).mkdir(exist_ok=True)
    numbers = map(str, (round(seconds / TICK_S), lines, commits))
    return ["bash", "-c", _SCRIPT, "ledger", str(folder), job, *numbers]


def files_in(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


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
    events = [row[0] for row in rows]
    return Ledger(
        job=job,
        task=int(task),
        attempt=int(attempt),
        rank=int(rank),
        node=node,
        keeper=int(keeper),
        times=tuple(sorted(float(row[1]) for row in rows)),
        done="done" in events,
        commits=events.count("committed"),
        resumed_from=files_in(path.parent / _RESTORED / path.name) if "resumed" in events else None,
    )
