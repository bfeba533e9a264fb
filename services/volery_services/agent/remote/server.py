"""Runs the commands that the first rank sends, as descendants of this rank's keeper."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from volery_services.agent.remote.link import Channel, Link
from volery_services.agent.remote.plan import Plan

_GREETINGS_AT_ONCE = 16


def main(gang_file: str) -> None:
    plan = Plan.read(gang_file)
    address, port = plan.address, plan.port
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server(("", port), family=family)
    except OSError as error:
        sys.exit(f"volery: cannot wait for remote starts on port {port}: {error.strerror}")
    greetings = threading.Semaphore(_GREETINGS_AT_ONCE)
    while greetings.acquire():
        arguments = (listener.accept()[0], plan.secret, greetings)
        threading.Thread(target=_serve, args=arguments, daemon=True).start()


def _serve(connection: socket.socket, secret: str, greetings: threading.Semaphore) -> None:
    link = Link(connection)
    with connection, contextlib.suppress(OSError):
        try:
            link.greet(secret, as_server=True)
        finally:
            greetings.release()
        _, command = next(link.frames())
        code = _run(command, link)
        link.send(Channel.EXIT, bytes([code if code >= 0 else 128 - code]))


def _run(command: bytes, link: Link) -> int:
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, shell=True, stdin=pipe, stdout=pipe, stderr=pipe)
    assert child.stdout
    assert child.stderr
    threading.Thread(target=_feed, args=(link, child.stdin), daemon=True).start()
    with child.stdout, child.stderr, ThreadPoolExecutor() as threads:
        threads.submit(link.forward, child.stdout.fileno(), Channel.STDOUT)
        threads.submit(link.forward, child.stderr.fileno(), Channel.STDERR)
    return child.wait()


def _feed(link: Link, stdin: IO[bytes]) -> None:
    with contextlib.suppress(OSError), stdin:
        for _, data in link.frames():
            if not data:
                return
            stdin.write(data)
            stdin.flush()
