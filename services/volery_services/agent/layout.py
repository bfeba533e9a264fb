"""The names of what the agent puts in a keeper's folder. `keeper.protocol` has the keeper's own."""

import re

from volery_services.agent.keeper import protocol

SCRATCH = "scratch"
RESULTS = "results"
CHECKPOINT = "checkpoint"
FOLDERS = {
    "VOLERY_SCRATCH": SCRATCH,
    "VOLERY_RESULTS_DIR": RESULTS,
    "VOLERY_CHECKPOINT_DIR": CHECKPOINT,
}
"""The folders that every rank gets, by variable. They are emptied and reused for the next rank."""
TMP = "tmp"
"""This folder is the rank's TMPDIR."""
REUSED = (*FOLDERS.values(), TMP)
USER = "user"
"""This file names the only user whose ranks the keeper runs, for an agent that adopts it."""
TASK_SOCKET = "task"
PYTHON_STARTUP = protocol.PYTHON_STARTUP
KEPT_BETWEEN_RANKS = {*REUSED, USER, TASK_SOCKET, PYTHON_STARTUP, protocol.SOCKET}

VENV = "venv"
PARENTS = "parents"
MPI_SESSION = "mpi"
CALL_SCRATCH = "call"
SYSTEM_TMP = "system-tmp"
"""This folder is mounted as the rank's private /tmp, when that is not its TMPDIR."""
VAR_TMP = "var-tmp"
"""This folder is mounted as the rank's private /var/tmp."""
WRITABLE = (*REUSED, VENV, PARENTS, MPI_SESSION, CALL_SCRATCH, SYSTEM_TMP, VAR_TMP)
IMAGE_TMP = {"image-tmp": "/tmp", "image-var-tmp": "/var/tmp"}
"""The folders that are mounted at these places in a rank's container."""
OVERLAY_WORK = "image-overlay"
"""The folder that overlayfs needs to lay the scratch folder over an image's WORKDIR."""

SCRIPT = "script"
BASELINE = "baseline.json"
STAGING_STATE = "luggage.json"
OUTBOX = "checkpoint-outbox"
"""This folder holds the commits that are not shipped yet. Only the agent may enter it."""
GANG = "gang.json"
PARENT_ENDS = "parents.json"
HOSTS = "hosts"
PROGRAMS = "bin"
REMOTE_START = "volery-rsh"

_OURS = {*KEPT_BETWEEN_RANKS, *WRITABLE, SCRIPT, BASELINE, STAGING_STATE, GANG, HOSTS, PROGRAMS}
_OURS |= {
    *IMAGE_TMP,
    OVERLAY_WORK,
    PARENT_ENDS,
    OUTBOX,
    protocol.SPEC,
    protocol.END,
    protocol.INPUT,
    protocol.STDOUT,
    protocol.STDERR,
}


def is_own_file(name: str) -> bool:
    """Return whether the agent or keeper makes a file of this name, or a draft or part of one."""
    return name in _OURS or re.sub(r"(\.new|\.draft|[.@]\d+)$", "", name) in _OURS
