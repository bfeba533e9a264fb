"""Runs a child process that can be stopped gracefully, and gets a signal if this process dies."""

import asyncio
import ctypes
import signal
import subprocess
from collections.abc import Mapping, Sequence

_PR_SET_PDEATHSIG = 1
_WATCH_S, _STOPPING_S = 0.1, 0.01


class Child(subprocess.Popen[bytes]):
    """A child in its own process group, so that Ctrl-C reaches only its parent.

    uvloop cannot start a process in a new group, so this does not use asyncio's subprocesses.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        on_parent_death: signal.Signals,
        *,
        pipe_output: bool = False,
    ) -> None:
        prctl = ctypes.CDLL(None).prctl
        super().__init__(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipe_output else None,
            stderr=subprocess.STDOUT if pipe_output else None,
            process_group=0,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, on_parent_death, 0, 0, 0),
        )

    async def exit_code(self, check_every_s: float = _WATCH_S) -> int:
        """Wait until the process has exited, and return its code."""
        while (code := self.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(check_every_s)
        return code

    async def stop(self, number: signal.Signals, grace_s: float) -> None:
        """Send the signal, and kill the process if it has not exited after `grace_s`."""
        self.send_signal(number)
        self.send_signal(signal.SIGCONT)  # A stopped process could not act on the signal.
        killing = asyncio.get_running_loop().call_later(grace_s, self.kill)
        await self.exit_code(_STOPPING_S)
        killing.cancel()
