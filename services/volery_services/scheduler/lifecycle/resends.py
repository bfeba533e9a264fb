"""Tells a resend of a job from a different job that was given the same key."""

import os
import re

from volery import submitter
from volery.errors import VoleryError
from volery.messages.stored_job import JobFields
from volery_services.scheduler.state.cluster import State

_NOT_COMPARED = {*submitter.FIELDS, "file_attributes", "stdin", "whole_output"}
"""These differ when the same job is sent from another machine or another copy of its folder."""
_OF_THE_LOGIN = re.compile(
    r"_|PWD|OLDPWD|SHLVL|HOME|PATH|USER|LOGNAME|SHELL|MAIL|HOSTNAME|DISPLAY|STY|LINES|COLUMNS"
    r"|WINDOWID|COLORTERM|LS_COLORS|(SSH_|XDG_|DBUS_|TERM|TMUX|VSCODE_|GNOME_|WAYLAND_)\w*"
)
"""Variables that `--inherit-env` brings along, and that differ between two logins."""
_SHOWN = 5


def earlier_job(state: State, user: str, spec: JobFields) -> int | None:
    """The id of the job that this is a resend of. Raises `conflict` if the key is another job's."""
    if not spec.key or (job_id := state.keys.get((user, spec.key))) is None:
        return None
    if different := _differences(state.jobs[job_id].spec, spec):
        cause = f"job {job_id} has this key, and differs in {', '.join(different[:_SHOWN])}"
        raise VoleryError("conflict", f"key: {cause}; give the new job another key")
    return job_id


def _differences(earlier: JobFields, later: JobFields) -> list[str]:
    """A copy from `spec` has the earlier submitter's values, so any change there is an edit."""
    is_copy = later.copy_of is not None
    paths = (earlier.script_path or "/", later.script_path or "/")
    ignored = set() if is_copy else _NOT_COMPARED
    ignored = ignored | (
        {"script_path"} if any(map(os.path.isabs, paths)) and not is_copy else set()
    )
    names = set(JobFields.model_fields) - ignored - {"env", "copy_of"}
    before, after = earlier.model_dump(include=names), later.model_dump(include=names)
    variables = sorted({name for name, _ in earlier.env.items() ^ later.env.items()})
    if "PWD" in earlier.env and "PWD" in later.env and not is_copy:  # It is a shell's whole set.
        variables = [name for name in variables if not _OF_THE_LOGIN.fullmatch(name)]
    fields = [name for name in before if before[name] != after[name]]
    return fields + [f"the variable {name:.64}" for name in variables]
