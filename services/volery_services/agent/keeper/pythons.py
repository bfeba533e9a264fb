"""Finds the Python processes that would lose what they have printed if they were sent TERM.

They are those whose script has replaced `PYTHONPATH`, so that `python_startup` was not loaded. An
interrupt ends them too, but lets them write out their buffers first.
"""

from volery_services.agent.keeper import files, rights, tree

_SIGNALS_CAUGHT, _SIGNALS_IGNORED = 31, 30  # Their places among the fields of /proc/PID/stat.


def holding_output(pids: set[int], ids: rights.Ids | None) -> set[int]:
    rights.look_as(ids)
    found = {pid for pid in pids if _holds_output(pid)}
    rights.look_as(None)
    return found


def _holds_output(pid: int) -> bool:
    name, fields = tree.stat_of(pid)
    if not name.startswith("python") or len(fields) <= _SIGNALS_CAUGHT:
        return False
    caught, ignored = int(fields[_SIGNALS_CAUGHT]), int(fields[_SIGNALS_IGNORED])
    if (caught | ignored) >> (tree.SIGTERM - 1) & 1 or not caught >> (tree.SIGINT - 1) & 1:
        return False
    variables = tree.read_proc(pid, "environ").split(b"\0")
    startup = b"/%b:" % files.PYTHON_STARTUP.encode()
    has_startup = any(it.startswith(b"PYTHONPATH=") and startup in it + b":" for it in variables)
    return len(variables) > 1 and not has_startup
