"""The messages that carry standard input from `volery run`, through the store, to a task.

A task asks for the input at an offset only when it has read all that came before. So the client
knows how much of its own input the job has really used, and can leave the rest to other readers.
"""

from typing import Annotated, Literal

from pydantic import Field

from volery import limits
from volery.messages import api
from volery.messages.protocol import Token
from volery.wire import Base64Bytes, Message, Request

HOLD_S = 1.5
"""How long the store holds either side's request while it has nothing to say."""
CLIENT_GONE_S = 60.0
"""After this long without a request from the client, a task is told that its input is lost."""


class InputChunk(Request):
    offset: api.Count
    data: Annotated[Base64Bytes, Field(max_length=limits.INPUT_CHUNK_BYTES)] = b""
    state: Literal["open", "ended", "lost"] = "open"
    """What follows the data. After `lost`, a task that reads on fails."""


class SendInput(api.AboutJob):
    """Answered as soon as a task waits for input, or else after a moment."""

    chunk: InputChunk | None = None
    """For the tasks that wait at its offset."""


class InputWanted(Message):
    offsets: list[int]
    """Where tasks are waiting. Each of them has read all the input before its offset."""


class AskInput(Message):
    """A node's request. The answer has no chunk if none came in time."""

    token: Token
    rank: api.Count
    offset: api.Count


class InputAnswer(Message):
    chunk: InputChunk | None = None
