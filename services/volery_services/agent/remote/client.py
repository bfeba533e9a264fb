"""The client, `rsh [-OPTION]... ADDRESS WORD...`. As with ssh, a remote shell runs the words."""

import getopt
import os
import socket
import sys
import threading
import time
from typing import NoReturn

from volery_services.agent.remote.connection import FrameType, GangFile, PeerConnection

_SSH_OPTIONS = "46ACNTXYaknqtvxE:F:c:i:l:o:p:"
"""Launchers may pass these ssh options. All are ignored except `-n`, which means no input."""
_RETRY_S = 0.05
_OWN_FAILURE = 255


def main(gang_file: str, *arguments: str) -> NoReturn:
    gang = GangFile.read(gang_file)
    try:
        options, words = getopt.getopt(list(arguments), _SSH_OPTIONS)
    except getopt.GetoptError as error:
        _fail(error.msg)
    if ("-n", "") in options:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if len(words) < 2:
        _fail("a remote start needs a host and a command")
    host, command = words[0], " ".join(words[1:])
    if host == gang.address:
        os.execl("/bin/sh", "sh", "-c", command)
    if host not in gang.ports:
        _fail(f"cannot start on {host}: it is not in the job's host file")
    try:
        link = _connect((host, gang.ports[host]), gang.secret, gang.timeout_s)
        sys.exit(_run(os.fsencode(command), link))
    except OSError as error:
        _fail(f"the remote start on {host} failed: {error.strerror or error}")


def _connect(server: tuple[str, int], secret: str, timeout_s: float) -> PeerConnection:
    """Connect and authenticate, with retries, since the other rank may start late or be paused."""
    give_up_at = time.monotonic() + timeout_s
    while True:
        try:
            link = PeerConnection(socket.create_connection(server, timeout_s))
            link.authenticate(secret, as_server=False)
        except OSError as error:
            if isinstance(error, PermissionError) or time.monotonic() > give_up_at:
                raise
            time.sleep(_RETRY_S)
        else:
            return link


def _run(command: bytes, link: PeerConnection) -> int:
    link.send(FrameType.COMMAND, command)
    threading.Thread(target=link.forward, args=(0, FrameType.STDIN), daemon=True).start()
    frames = link.frames()
    while (frame := next(frames))[0] != FrameType.EXIT:
        stream = sys.stdout if frame[0] == FrameType.STDOUT else sys.stderr
        stream.buffer.write(frame[1])
        stream.buffer.flush()
    return frame[1][0]


def _fail(message: str) -> NoReturn:
    print(f"volery: {message}", file=sys.stderr)
    sys.exit(_OWN_FAILURE)
