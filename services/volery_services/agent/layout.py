"""What the agent puts in a keeper's folder for a rank. See also `keeper.files` and the porter."""

from volery_services.agent.files.porter import CHECKPOINT, RESULTS, SCRATCH

FOLDERS = {
    "VOLERY_SCRATCH": SCRATCH,
    "VOLERY_RESULTS_DIR": RESULTS,
    "VOLERY_CHECKPOINT_DIR": CHECKPOINT,
}
"""Every rank finds these, empty unless they were prepared. They are reused, as is its socket."""
TASK_SOCKET = "task"

SCRIPT = "script"
GANG = "gang.json"
HOSTS = "hosts"
PROGRAMS = "bin"
REMOTE_START = "volery-rsh"
