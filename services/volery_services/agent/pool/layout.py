"""What the agent puts in a keeper's folder for a rank. See also `keeper.files`."""

import re

from volery_services.agent.keeper import files

SCRATCH = "scratch"
RESULTS = "results"
CHECKPOINT = "checkpoint"
FOLDERS = {
    "VOLERY_SCRATCH": SCRATCH,
    "VOLERY_RESULTS_DIR": RESULTS,
    "VOLERY_CHECKPOINT_DIR": CHECKPOINT,
}
"""Every rank finds these, empty unless they were prepared. They are reused, as is its socket."""
TMP = "tmp"
"""The rank's TMPDIR."""
REUSED = (*FOLDERS.values(), TMP)
USER = "user"
"""The name of the only user whose ranks the keeper takes, for an agent that adopts it."""
TASK_SOCKET = "task"
PYTHON_STARTUP = files.PYTHON_STARTUP

VENV = "venv"
PARENTS = "parents"
MPI_SESSION = "mpi"
CALL_SCRATCH = "call"
SYSTEM_TMP = "system-tmp"
"""What the rank sees as /tmp, where that is private and is not its TMPDIR."""
WRITABLE = (*REUSED, VENV, PARENTS, MPI_SESSION, CALL_SCRATCH, SYSTEM_TMP)

SCRIPT = "script"
BASELINE = "baseline.json"
NOTE = "luggage.json"
GANG = "gang.json"
HOSTS = "hosts"
PROGRAMS = "bin"
REMOTE_START = "volery-rsh"

_OURS = {
    *(*WRITABLE, TASK_SOCKET, PYTHON_STARTUP, SCRIPT, BASELINE, NOTE, GANG, HOSTS, PROGRAMS),
    USER,
    *(files.SOCKET, files.ORDER, files.END, files.INPUT, files.STDOUT, files.STDERR),
}


def is_volerys(name: str) -> bool:
    """Whether the agent or the keeper has made the file of this name, or a draft or part of it."""
    return name in _OURS or re.sub(r"(\.new|\.draft|[.@]\d+)$", "", name) in _OURS
