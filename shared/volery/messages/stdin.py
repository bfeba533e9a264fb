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
"""How long the store keeps a client's or a node's request open while it has no answer."""
CLIENT_GONE_S = 60.0
"""After this long without a request from the client, a task is told that its input is lost."""


class InputChunk(Request):
    offset: api.Count
    data: Annotated[Base64Bytes, Field(max_length=limits.INPUT_CHUNK_BYTES)] = b""
    state: Literal["open", "ended", "lost"] = "open"
    """Whether more input follows `data`. After `lost`, a task that reads further fails."""


class SendInput(api.AboutJob):
    """Gives a job input. The reply comes when a task waits for more, or within seconds."""

    chunk: InputChunk | None = None
    """The input for the tasks that wait at this chunk's offset. If none does, it is dropped."""


class InputWanted(Message):
    offsets: list[int]
    """The offsets at which tasks are waiting. Each has read all input before its offset."""


class AskInput(Message):
    """A node's request for a rank's input at `offset`. The reply is empty if none came."""

    token: Token
    rank: api.Count
    offset: api.Count


class InputAnswer(Message):
    chunk: InputChunk | None = None
