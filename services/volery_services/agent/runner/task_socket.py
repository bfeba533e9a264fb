"""Serves `VOLERY_SOCKET`, on which `volery.task` sends one line of JSON and reads one back."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Literal

from volery.errors import VoleryError
from volery.messages.protocol import Token
from volery.wire import Message, decode, encode, encode_error

_CALL_BYTES = 1024
_SILENCE_S = 5.0
_RETRY_S = 0.5


class TaskRequest(Message):
    verb: Literal["checkpoint", "gang"]
    rank: str
    """The caller's key. The socket is reused, and may still hold a request of the previous rank."""
    id: Token


Answer = Callable[[TaskRequest], Awaitable[Message]]


async def serve(listener: socket.socket, key: str, answer: Answer) -> None:
    """Answer one request at a time, which keeps checkpoints in order and prevents a flood."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError:
            await asyncio.sleep(_RETRY_S)
            continue
        with connection, contextlib.suppress(OSError):  # A disconnected caller retries.
            reply = await _reply(await _read_line(connection), key, answer)
            async with asyncio.timeout(_SILENCE_S):
                await loop.sock_sendall(connection, reply + b"\n")


async def _read_line(connection: socket.socket) -> bytes:
    line = b""
    async with asyncio.timeout(_SILENCE_S):
        while not line.endswith(b"\n") and len(line) < _CALL_BYTES:
            if not (more := await asyncio.get_running_loop().sock_recv(connection, _CALL_BYTES)):
                break
            line += more
    return line


async def _reply(line: bytes, key: str, answer: Answer) -> bytes:
    try:
        if (call := decode(TaskRequest, line)).rank != key:
            raise VoleryError("denied", "this socket is another attempt's")
        return encode(await answer(call))
    except VoleryError as error:
        return encode_error(error)
    except OSError as error:
        return encode_error(VoleryError("unavailable", f"the agent failed: {error.strerror}"))
