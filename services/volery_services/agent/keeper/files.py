"""What a keeper and its agent agree on: the files in the keeper's folder, and their messages.

A keeper outlives an upgrade of its agent, so add to these and never change them. The agent sends
`(verb, argument)`. The keeper sends its whole status, as a dict, whenever that changes.
"""

SOCKET = "socket"
ORDER = "order"
"""What to run. It exists from before the start until the scheduler has logged the end."""
END = "end"
"""The last status of a keeper that had no agent to tell."""
STDOUT = "stdout"
STDERR = "stderr"
PYTHON_STARTUP = "python-startup"
"""A folder on every rank's `PYTHONPATH`."""
INPUT = "input"
"""The chunk of standard input that the last `FEED` was about."""

RUN = "run"
RENEW = "renew"
RESUME = "resume"
REVOKE = "revoke"
STOP = "stop"
KILL = "kill"
FEED = "feed"

MARKER = "VOLERY_MARKER"
"""Every process of a rank has this variable, by which the agent finds it if the keeper dies."""

MARSHAL_VERSION = 4
MESSAGE_BYTES = 1 << 15


def head_and_tail(cap: int) -> tuple[int, int]:
    """How many bytes are kept of the beginning and of the end of a stream that passes the cap."""
    return cap - cap // 8, cap // 8


def part(stream: str, offset: int) -> str:
    """The file that holds a stream from this offset on."""
    return f"{stream}@{offset}" if offset else stream


def offset_of(stream: str, name: str) -> int | None:
    """The reverse of `part`, or None for a file that is no part of the stream."""
    base, _, offset = name.partition("@")
    return int(offset or 0) if base == stream and (offset.isdecimal() or not offset) else None


def of_passed(stream: str, place: int) -> str:
    """The output of a task that has passed in a sprint."""
    return f"{stream}.{place}"
