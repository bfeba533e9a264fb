"""Finds mpirun, torchrun and their helpers, so that a signal for the job can go round them.

They would die of a warning or pass it on a second time, and cut short the wait after a TERM.
"""

import os

from volery_services.agent.keeper import rights, tree

_MARKS = {b"OMPI_COMM_WORLD_RANK", b"TORCHELASTIC_RUN_ID"}


def among(pids: list[int], stands_by: bool, ids: rights.Ids | None) -> set[int]:
    rights.look_as(ids)
    launched = {pid for pid in pids if _was_launched(pid)}
    rights.look_as(None)
    if stands_by and launched:
        return set(pids) - launched
    parents = {pid: _parent(pid) for pid in pids}
    launchers = {parents[pid] for pid in launched} - launched - {os.getpid()}
    remote_starts = {pid for pid in pids if parents[pid] in launchers} - launched
    return launchers | remote_starts


def _was_launched(pid: int) -> bool:
    return any(
        pair.partition(b"=")[0] in _MARKS for pair in tree.read_proc(pid, "environ").split(b"\0")
    )


def _parent(pid: int) -> int:
    fields = tree.stat_of(pid)[1]
    return int(fields[1]) if fields else 0
