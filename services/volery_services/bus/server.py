"""Runs nats-server as a child process, with its log folded into ours."""

import asyncio
import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import structlog

from volery import limits
from volery.errors import VoleryError
from volery.home import SERVICE_CREDENTIAL, Credential
from volery.runtime.processes import die_with_parent
from volery_services.bus.config import addresses, initialise, write_server_config

log = structlog.get_logger()

_START_S = 120
_STOP_S = 10
_DISK_CHECK_S = 0.2
_LEAST_FREE_BYTES = 8 * limits.MIB
_LOG_LINE = re.compile(r"\[\d+\] \S+ \S+ \[(\w+)\] ?(.*)")


def find_program() -> str:
    """`$VOLERY_NATS_SERVER`, or nats-server on PATH or where Debian puts it."""
    path = os.pathsep.join((os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"))
    name = os.environ.get("VOLERY_NATS_SERVER", "nats-server")
    if program := shutil.which(name, path=path):
        return program
    raise VoleryError(
        "not_found", f"{name} is not installed; on Debian or Ubuntu, `apt install nats-server`"
    )


def version_of(program: str) -> tuple[int, ...]:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", banner)[:3]))


def configure(
    home: Path, port: int | None = None, servers: int | None = None, listen: str | None = None
) -> Credential:
    """Write the credentials and each server's configuration, and return the user's credential."""
    known = addresses(home)[0] if (home / SERVICE_CREDENTIAL).exists() else None
    moves = known and known != (listen or known[0], port or known[1])
    with _locked(home, 1) if moves else contextlib.nullcontext():
        credential = initialise(home, port, servers, listen)
    try:
        version = version_of(find_program())
    except VoleryError:
        version = ()  # It may be installed later. Each start writes the configuration again.
    for number in range(1, len(credential.servers) + 1):
        write_server_config(home, number, version)
    return credential


@contextlib.contextmanager
def _locked(home: Path, number: int) -> Iterator[None]:
    """Keeps a server from being started twice, or given a new address while it runs."""
    with (home / f"bus-{number}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise VoleryError("conflict", f"the bus of {home} is running; stop it first") from None
        yield


class Server:
    """One nats-server of the cluster in `home`."""

    def __init__(self, program: str, config: Path, address: str) -> None:
        self._command = [program, "--config", str(config)]
        self._folder = config.with_suffix("")
        self._address = address
        self._process: subprocess.Popen[bytes] | None = None
        self._output = asyncio.StreamReader()
        self._complaint = ""

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, home: Path, number: int = 1) -> AsyncIterator["Server"]:
        """Enter once the server takes clients, and stop it on leaving."""
        program = find_program()
        config = write_server_config(home, number, version := version_of(program))
        if version < (2, 10) and len(addresses(home)) > 1:
            log.warning(
                "on nats-server 2.9, the servers' copies can come to differ after one freezes or "
                "is cut off; use a current release, or one server"
            )
        host, port = addresses(home)[number - 1]
        with _locked(home, number):
            server = cls(program, config, f"{host}:{port}")
            try:
                await server._start()
                yield server
            finally:
                await server._stop(signal.SIGINT)

    async def watch(self) -> None:
        """Relay the server's log, and raise if it exits.

        On a full disk nats-server 2.9 hangs for good and says nothing. So it is kept stopped
        while there is no room.
        """
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DISK_CHECK_S):
                    await self._relay_log()
            if self._is_disk_full():
                await self._stop(signal.SIGKILL)
                await self._start()

    def _is_disk_full(self) -> bool:
        return shutil.disk_usage(self._folder).free < _LEAST_FREE_BYTES

    async def _start(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self._is_disk_full():
            log.error(
                "the disk is full; the bus is down until there is room", path=str(self._folder)
            )
        while self._is_disk_full():  # noqa: ASYNC110
            await asyncio.sleep(_DISK_CHECK_S)
        self._process = subprocess.Popen(  # noqa: ASYNC220 (uvloop's spawn has no process_group)
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # Ctrl-C reaches us alone, and we stop the bus last.
            preexec_fn=die_with_parent(signal.SIGKILL),
        )
        self._output = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(self._output), self._process.stdout
        )
        async with asyncio.timeout(_START_S):
            await self._relay_log(until="Server is ready")
        log.info("bus is listening", address=self._address, pid=self._process.pid)

    async def _relay_log(self, until: str | None = None) -> None:
        async for raw in self._output:
            line = raw.decode(errors="replace").strip()
            level, text = match.groups() if (match := _LOG_LINE.match(line)) else ("FTL", line)
            if text == until:
                return
            if level == "FTL":
                self._complaint = self._complaint or text
            elif level == "INF" or text.startswith("Plaintext passwords"):
                log.debug(text)
            else:
                log.warning(text)
        if taken := re.search(r"listen tcp (\S+): bind: address already in use", self._complaint):
            raise VoleryError("conflict", f"{taken[1]} is taken; choose another port with --port")
        raise VoleryError(
            "unavailable", f"nats-server exited: {self._complaint or 'no cause given'}"
        )

    async def _stop(self, number: signal.Signals) -> None:
        if process := self._process:
            process.send_signal(number)
            try:
                await asyncio.to_thread(process.wait, _STOP_S)
            except subprocess.TimeoutExpired:
                process.kill()
                await asyncio.to_thread(process.wait)
