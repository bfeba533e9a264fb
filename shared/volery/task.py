"""What a running task can ask of its node's agent. It needs no credential, and loads quickly.

In an image, `checkpoint` must work on Python 3.9 with only the standard library.
"""

import json
import os
import socket
import time
from typing import TYPE_CHECKING, Any

from volery.errors import VoleryError
from volery.sockets import short_path

if TYPE_CHECKING:
    from volery.messages.protocol import Gang

__all__ = ["checkpoint", "gang"]

_RETRY_S = 0.1
_TRIES = 6_000  # A count and not a deadline, so that a paused task does not time out.


def checkpoint() -> None:
    """Commit what is now in `$VOLERY_CHECKPOINT_DIR`, for the task's next attempt to start with.

    Leave the folder alone until this returns, which it does once the node has a copy. The node
    then stores that while the task runs on. If it cannot, the next call commits and then raises.

    With several ranks, each one's first call belongs to one checkpoint, their second to the next,
    and so on. No call waits for another rank's.
    """
    _ask("checkpoint")


def gang() -> "Gang":
    """Return this rank's number, its peers' addresses, and the secret that they share."""
    from volery.messages.protocol import Gang

    return Gang.model_validate(_ask("gang"))


def _ask(verb: str) -> Any:
    """Send a request to the agent, and retry while it restarts. `id` lets it detect a repeat."""
    path, rank = os.environ.get("VOLERY_SOCKET"), os.environ.get("VOLERY_MARKER")
    if not (path and rank):
        missing = "VOLERY_MARKER" if path else "VOLERY_SOCKET"
        raise VoleryError("invalid", f"{verb} works only inside a task: {missing} is not set")
    request = json.dumps({"verb": verb, "rank": rank, "id": os.urandom(8).hex()})
    for _ in range(_TRIES):
        if answer := _exchange(path, request.encode() + b"\n"):
            reply = json.loads(answer)
            if error := reply.get("error"):
                raise VoleryError(error["code"], error["message"])
            return reply
        time.sleep(_RETRY_S)
    raise VoleryError("unavailable", "the node's agent has been away for ten minutes")


def _exchange(path: str, request: bytes) -> "bytes | None":
    """Return the agent's reply, or None if no agent is listening or it exits before replying."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, short_path(path) as address:
            connection.settimeout(None)
            connection.connect(address)
            connection.sendall(request)
            with connection.makefile("rb") as stream:
                answer = stream.readline()
    except ConnectionError:
        return None
    except OSError as error:
        raise VoleryError("unavailable", f"cannot reach {path}: {error.strerror}") from None
    return answer if answer.endswith(b"\n") else None
