"""The stream of a command that `exec` runs. `keeper.commands` has the other side."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import termios

from volery.messages.interactive import Exec, Size, StreamEnd
from volery.transport.stream_core import BUFFER_BYTES
from volery_services.agent.keeper import protocol
from volery_services.agent.pool.keeper_handle import KeeperHandle
from volery_services.agent.streams import keeper_calls
from volery_services.agent.streams.endpoint import Endpoint
from volery_services.agent.streams.terminal import TERMINAL_BUFFER_BYTES

_OUTPUT_BYTES = 4096


async def start(keeper: KeeperHandle, rank: str, stream: str, request: Exec) -> Endpoint:
    terminal = request.terminal
    call, passed = await keeper_calls.call(
        keeper,
        verb=protocol.EXEC,
        id=stream,
        rank=rank,
        argv=list(request.command),
        env=({"TERM": terminal.term} if terminal else {}) | request.env,
        cwd=request.cwd,
        size=terminal and (terminal.rows, terminal.columns),
    )
    return _Command(call, passed)


async def run(
    keeper: KeeperHandle, rank: str, argv: list[str], timeout_s: float
) -> tuple[StreamEnd, bytes] | None:
    """Run a command of the agent's own. Return its end and first output, or None if it is late."""
    request: dict[str, object] = {"rank": rank, "argv": argv, "env": {}, "cwd": None, "size": None}
    call, (stdin, *pipes) = await keeper_calls.call(
        keeper, verb=protocol.EXEC, id=secrets.token_hex(8), **request
    )
    loop, output = asyncio.get_running_loop(), bytearray()

    def read(pipe: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(pipe, BUFFER_BYTES)):
                loop.remove_reader(pipe)
            output.extend(data[: _OUTPUT_BYTES - len(output)])

    try:
        for pipe in pipes:
            os.set_blocking(pipe, False)
            loop.add_reader(pipe, read, pipe)
        os.close(stdin)
        call.send(protocol.END_OF_INPUT)
        async with asyncio.timeout(timeout_s):
            end = await _end_on(call)
        for pipe in pipes:
            read(pipe)
    except TimeoutError:
        return None
    finally:
        call.close()  # This ends the command if it still runs.
        for pipe in pipes:
            loop.remove_reader(pipe)
            os.close(pipe)
    return end, bytes(output)


async def _end_on(call: socket.socket) -> StreamEnd:
    end, _ = await keeper_calls.next_message(call)
    if end and "error" in end:
        end = {"exit_code": 126, "detail": end["error"][1]}
    killed = {"exit_code": 128 + signal.SIGKILL, "detail": protocol.KILLED_WITH_TASK}
    return StreamEnd.model_validate(end or killed)


class _Command(Endpoint):
    def __init__(self, call: socket.socket, passed: list[int]) -> None:
        """`passed` is a terminal, or the pipes for stdin, stdout and stderr."""
        self._call = call
        self._terminal = passed[0] if len(passed) == 1 else None
        if self._terminal is None:
            super().__init__(passed[0], passed[1:], BUFFER_BYTES)
        else:
            stdin, stdout = os.dup(self._terminal), os.dup(self._terminal)
            super().__init__(stdin, [stdout], TERMINAL_BUFFER_BYTES)
        self._waiting = asyncio.create_task(self._wait())

    def resize(self, size: Size) -> None:
        if self._terminal is None:
            super().resize(size)
        else:
            termios.tcsetwinsize(self._terminal, (size.rows, size.columns))

    def send_signal(self, name: str) -> None:
        with contextlib.suppress(OSError):  # It has ended.
            self._call.send(bytes([signal.Signals[name]]))

    def on_input_ended(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):  # It has ended.
            self._call.send(protocol.END_OF_INPUT)

    def on_task_ended(self) -> None:
        """Do nothing, since the supervisor reports the end."""

    def close(self) -> None:
        super().close()
        if self._terminal is not None:
            os.close(self._terminal)
        self._waiting.cancel()
        self._waiting.add_done_callback(lambda _: self._call.close())

    async def _wait(self) -> None:
        self.finish(await _end_on(self._call))
