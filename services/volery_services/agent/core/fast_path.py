"""Decides which ranks take each of two fast paths: no preparation, and launch batches.

Name a job option in `needs_staging` if the stager has work to do for it before each task, and in
`may_batch` if the agent has work to do while the task runs or afterwards.
"""

from volery.messages.protocol import Assignment
from volery.messages.stored_job import StoredJob


def needs_staging(spec: StoredJob, assignment: Assignment) -> bool:
    """Return whether the stager has to fetch or set up anything before the launch."""
    inputs = spec.brings_files or spec.calls or spec.stored_lines or spec.packages is not None
    checkpoints = assignment.checkpoint or spec.checkpoint_dir or spec.checkpoint_by == "first"
    others = spec.script_path or spec.secrets or spec.image
    return bool(inputs or checkpoints or assignment.inherits or others)


def needs_preparation(spec: StoredJob, assignment: Assignment, is_tenant: bool) -> bool:
    """Return whether the rank must go through `Prepare` instead of being launched at once."""
    return is_tenant or spec.is_gang or spec.pty or needs_staging(spec, assignment)


def may_batch(spec: StoredJob, assignment: Assignment) -> bool:
    """Return whether a keeper can run the task in a launch batch, with no help from the agent."""
    return not (spec.stdin or spec.pty or spec.results or needs_staging(spec, assignment))
