"""Runs the commands that the first rank sends, as descendants of this rank's keeper."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from volery_services.agent.remote.connection import FrameType, GangFile, PeerConnection

_HANDSHAKES_AT_ONCE = 16


def main(gang_file: str) -> None:
    gang = GangFile.read(gang_file)
    address, port = gang.address, gang.port
    try:
        listener = _listen(address, port)
    except OSError as error:
        sys.exit(f"volery: cannot wait for remote starts on port {port}: {error.strerror}")
    signalled, wakeup = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)  # Any thread may be the one that takes the signal.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_accept, args=(listener, gang.secret), daemon=True).start()
    os.read(signalled, 1)


def _accept(listener: socket.socket, secret: str) -> None:
    """Serve each connection in a thread that delays our exit until its command has ended."""
    handshakes = threading.Semaphore(_HANDSHAKES_AT_ONCE)
    while handshakes.acquire():
        arguments = (listener.accept()[0], secret, handshakes)
        threading.Thread(target=_serve, args=arguments, daemon=False).start()


def _listen(address: str, port: int) -> socket.socket:
    """Listen on the node's address, or on all interfaces if that address is behind NAT."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        return socket.create_server(("", port), family=family)


def _serve(connection: socket.socket, secret: str, handshakes: threading.Semaphore) -> None:
    link = PeerConnection(connection)
    with connection, contextlib.suppress(OSError):
        try:
            link.authenticate(secret, as_server=True)
        finally:
            handshakes.release()
        _, command = next(link.frames())
        _run(command, link)


def _run(command: bytes, link: PeerConnection) -> None:
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, shell=True, stdin=pipe, stdout=pipe, stderr=pipe)
    assert child.stdout
    assert child.stderr
    with child.stdout, child.stderr, ThreadPoolExecutor() as threads:
        threads.submit(_feed, link, child.stdin)
        out = threads.submit(link.forward, child.stdout.fileno(), FrameType.STDOUT)
        link.forward(child.stderr.fileno(), FrameType.STDERR)
        out.result()
        code = child.wait()
        link.send(FrameType.EXIT, bytes([code if code >= 0 else 128 - code]))


def _feed(link: PeerConnection, stdin: IO[bytes] | None) -> None:
    """Copy frames to `stdin`, then drain the rest: closing with unread input causes a reset."""
    assert stdin
    with contextlib.suppress(OSError), stdin:
        for _, data in link.frames():
            if not data:
                break
            stdin.write(data)
            stdin.flush()
    with contextlib.suppress(OSError):
        for _ in link.frames():
            pass
