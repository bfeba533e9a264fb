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

RUN = "run"
RENEW = "renew"
RESUME = "resume"
REVOKE = "revoke"
STOP = "stop"
KILL = "kill"

MARSHAL_VERSION = 4
MESSAGE_BYTES = 1 << 15


def of_passed(stream: str, place: int) -> str:
    """The output of a task that has passed in a sprint."""
    return f"{stream}.{place}"
