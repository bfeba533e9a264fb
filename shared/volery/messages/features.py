"""The optional abilities of agents, which may be upgraded later than the scheduler.

An agent ignores the fields that it does not know. So it lists its features when it joins, and a job
is placed only on nodes that list every feature it needs. To add a feature, name it here and say in
`needed_by` which jobs need it.
"""

from enum import StrEnum

from volery.messages.stored_job import JobFields

_USUAL_UMASK = 0o022


class Feature(StrEnum):
    CALLS = "calls"
    """Each Python call gets its own folders."""
    CHECKPOINTS = "checkpoints"
    """Results are restored with a checkpoint, and success leaves the last checkpoint in place."""
    DEFLATE = "deflate"
    """The agent takes compressed messages."""
    EXEC = "exec"
    """The agent answers `exec`, `port-forward` and `signal`. No job needs it to be placed."""
    IMAGES = "images"
    """The agent has run a container on its node."""
    IMAGE_GPUS = "image-gpus"
    """The node has a CDI description of each of its GPUs, by which to pass it to a container."""
    INPUTS = "inputs"
    OUTPUT_FILE = "output-file"
    PARAMETERS = "parameters"
    PLACEHOLDERS = "placeholders"
    PROJECT = "project"
    PTY = "pty"
    RESULTS = "results"
    """Sent files keep their modes and times, and results may come from the start folder."""
    SCRIPT_PATH = "script-path"
    SECRETS = "secrets"
    STDIN = "stdin"
    UMASK = "umask"
    UPDATES = "updates"
    """The agent tells a job's revisions apart, and changes the time limit of a running task."""


def needed_by(job: JobFields) -> set[Feature]:
    """Return the features without which the job would lose or expose files, or compute wrongly.

    The locale, thread counts and a looser umask need no feature, so that plain jobs run anywhere.
    """
    needs = {
        Feature.CALLS: job.calls,
        Feature.CHECKPOINTS: job.checkpoint_dir,
        Feature.IMAGES: job.image,
        Feature.IMAGE_GPUS: job.image and job.gpus,
        Feature.INPUTS: job.inputs,
        Feature.OUTPUT_FILE: job.output,
        Feature.PARAMETERS: job.parameter_names,
        Feature.PLACEHOLDERS: job.is_array and job.placeholders.uses_names(job.command),
        Feature.PROJECT: job.project_dir,
        Feature.PTY: job.pty,
        Feature.RESULTS: job.files or job.results,
        Feature.SCRIPT_PATH: job.script_path,
        Feature.SECRETS: job.secrets,
        Feature.STDIN: job.stdin,
        Feature.UMASK: (job.umask or 0) & ~_USUAL_UMASK,
    }
    return {feature for feature, is_needed in needs.items() if is_needed}
