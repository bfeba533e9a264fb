"""Requests to signed addresses, against a server that says nothing."""

import signal
import socket
import subprocess
import sys

# The loop takes the signal itself, since Python's own handler misses one that comes just as the
# loop goes to sleep.
PROGRAM = """
import asyncio, signal, sys
from volery.files import direct

async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, sys.exit, 130)
    await direct.request("GET", sys.argv[1], {}, silence_s=600)

asyncio.run(main())
"""


def test_an_interrupt_does_not_wait_for_a_silent_object_store():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        with subprocess.Popen([sys.executable, "-c", PROGRAM, url]) as client, server.accept()[0]:
            client.send_signal(signal.SIGINT)

            assert client.wait(30) == 130
