"""Finds the processes of a rank that should not simply get its warning signal or SIGTERM."""

import os

from volery_services.agent.keeper import protocol, rights, tree

_WORKER_VARIABLES = {b"OMPI_COMM_WORLD_RANK", b"TORCHELASTIC_RUN_ID"}
_SIGNALS_CAUGHT, _SIGNALS_IGNORED = 31, 30  # Their indexes in the fields from `tree.stat_of`.


def launchers_among(pids: list[int], stands_by: bool, ids: rights.Ids | None) -> set[int]:
    """Return the pids of mpirun, torchrun and their helpers, which must not be signalled.

    They would die of a warning or forward it a second time, and cut short the wait after SIGTERM.
    """
    rights.open_files_as(ids)
    workers = {pid for pid in pids if not _WORKER_VARIABLES.isdisjoint(_variables(pid))}
    rights.open_files_as(None)
    if stands_by and workers:
        return set(pids) - workers
    parents = {pid: int(fields[1]) if (fields := tree.stat_of(pid)[1]) else 0 for pid in pids}
    launchers = {parents[pid] for pid in workers} - workers - {os.getpid()}
    remote_starts = {pid for pid in pids if parents[pid] in launchers} - workers
    return launchers | remote_starts


def buffering_pythons(pids: set[int], ids: rights.Ids | None) -> set[int]:
    """Return the Python processes that would lose buffered output on SIGTERM, but not on SIGINT.

    Their script has replaced `PYTHONPATH`, so they did not load `python_startup`.
    """
    rights.open_files_as(ids)
    found = set(filter(_is_buffering_python, pids))
    rights.open_files_as(None)
    return found


def _is_buffering_python(pid: int) -> bool:
    name, fields = tree.stat_of(pid)
    if not name.startswith("python") or len(fields) <= _SIGNALS_CAUGHT:
        return False
    caught, ignored = int(fields[_SIGNALS_CAUGHT]), int(fields[_SIGNALS_IGNORED])
    if (caught | ignored) >> (tree.SIGTERM - 1) & 1 or not caught >> (tree.SIGINT - 1) & 1:
        return False
    variables, startup = _variables(pid), b"/%b:" % protocol.PYTHON_STARTUP.encode()
    return bool(variables) and startup not in variables.get(b"PYTHONPATH", b"") + b":"


def _variables(pid: int) -> dict[bytes, bytes]:
    pairs = tree.read_proc(pid, "environ").split(b"\0")[:-1]
    return dict(pair.partition(b"=")[::2] for pair in pairs)
