"""The requests that change a job after it was submitted."""

from typing import Annotated

from pydantic import AfterValidator, Field

from volery.messages import spec
from volery.messages.api import AboutJob
from volery.units import Bandwidth, Bytes, parse_duration

NO_LIMIT = "none"
STALE_SCRIPT = "send: the job has its own copy of its script, so name the script again as well"


def _time_change(given: str | float) -> str:
    """Return the limit in seconds, with any `+` kept, or `none`."""
    if given == NO_LIMIT:
        return NO_LIMIT
    sign = "+" if isinstance(given, str) and given.startswith("+") else ""
    if not (span := parse_duration(str(given).removeprefix("+") if sign else given, "m")):
        raise ValueError("must be longer than zero")
    return f"{sign}{span.total_seconds():f}s"


TimeChange = Annotated[str | float, AfterValidator(_time_change)]


class Amend(AboutJob):
    """What both `retry` and `update` can change. A field that is null stays as it is."""

    key: spec.Name | None = None
    """An idempotency key: a repeated request with the same key does nothing more."""
    time: TimeChange | None = None
    """A new time limit, more time as in `+12h`, or `none`."""
    memory: Bytes | None = None


class Retry(Amend):
    """Runs a job's failed tasks again, each from its checkpoint if it has one."""


class Update(Amend):
    """Changes an unfinished job. Resources change for the tasks that start from now on."""

    priority: spec.Priority | None = None
    max_running: spec.Tasks | None = None
    cpus: spec.Cpus | None = None
    gpus: spec.Gpus | None = None
    disk: Bytes | None = None
    bandwidth: Bandwidth | None = None
    resource: spec.Counters | None = None
    """These add to or override those of the job, as do `env` and `secrets`."""
    pool: spec.Identifier | None = None

    command: tuple[spec.Text, ...] | None = Field(default=None, repr=False)
    """This and the fields after it are for a service, whose replicas are replaced one by one."""
    script: spec.Text | None = Field(default=None, repr=False)
    script_path: spec.Text | None = None
    env: dict[spec.VariableName, spec.Text] | None = Field(default=None, repr=False)
    secrets: tuple[spec.SecretName, ...] | None = None
    files: spec.Digest | None = None
    file_attributes: spec.Digest | None = None
    packages: spec.Text | None = Field(default=None, repr=False)
    project_dir: spec.Text | None = None
    image: spec.Image | None = None
    image_secret: spec.SecretName | None = None
    entrypoint: spec.Text | None = None
    health_command: spec.Text | None = Field(default=None, repr=False)


_NAMES = list(Update.model_fields)
SERVICE_FIELDS = frozenset(_NAMES[_NAMES.index("command") :])
IN_PLACE_FIELDS = frozenset({"time", "priority", "max_running"})
"""The fields whose change holds for the tasks that run already."""
