"""The steps of docs/hosts.md, with each machine in a network namespace of `with-racks.sh`."""

import contextlib
import socket
import subprocess
import sys
import threading

import pytest

from tests.support.cluster import VOLERY, Cluster
from tests.support.paths import ROOT
from tests.support.waiting import eventually
from volery.transport.home import Credential

HEAD, WORKER, LAPTOP = "a1", "b1", "b2"
EXAMPLE = ROOT / "examples" / "bare_client.py"
EVERY_PROTOCOL = socket.htons(3)

pytestmark = pytest.mark.skipif(
    "rack-a" not in dict(socket.if_nameindex()).values(), reason="run by test_beds.py"
)


@contextlib.contextmanager
def tapped(link):
    """Yields all that crosses the link, as it arrives."""
    seen = bytearray()

    def listen():
        with contextlib.suppress(OSError):
            while True:
                seen.extend(tap.recv(1 << 17))

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, EVERY_PROTOCOL) as tap:
        tap.bind((link, 0))
        threading.Thread(target=listen, daemon=True).start()
        yield seen


def test_a_worker_and_a_user_join_a_head_and_nothing_crosses_in_clear_text(tmp_path):
    with Cluster(tmp_path) as cluster, tapped(f"v-{HEAD}") as wire:

        def machine(host):
            env = {"VOLERY_HOME": str(cluster.home / host)}
            return {"env": env, "prefix": ("ip", "netns", "exec", host)}

        def volery(host, *arguments):
            env, prefix = machine(host).values()
            command = [*prefix, *VOLERY, *arguments]
            options = {"env": cluster.env | env, "cwd": tmp_path, "timeout": 60}
            return subprocess.check_output(command, text=True, **options)

        volery(HEAD, "init", "--advertise", "10.77.0.11")
        cluster.start("head", "serve", "bus", "scheduler", "detector", "store", **machine(HEAD))
        cluster["head"].wait_for_log("leading")
        volery(HEAD, "node", "add", "n1", "--to", "n1.json")
        volery(HEAD, "user", "add", "ann", "--to", "ann.json")

        volery(WORKER, "join", "n1.json")
        cluster.start("agent", "serve", "agent", **machine(WORKER))
        volery(LAPTOP, "connect", "ann.json")
        output = volery(LAPTOP, "run", "--", "sh", "-c", "echo $VOLERY_NODE; ip -br address")
        example = [sys.executable, EXAMPLE, tmp_path / "ann.json", "echo", "bare"]

        assert (
            subprocess.check_output([*machine(LAPTOP)["prefix"], *example], timeout=60) == b"bare\n"
        )
        assert output.startswith("n1\n")
        assert "10.77.0.21/24" in output
        assert b'"tls_required":true' in wire
        passwords = [Credential.read(file).password for file in tmp_path.glob("*.json")]
        assert [text for text in (*passwords, "volery.", "CONNECT") if text.encode() in wire] == []

        volery(HEAD, "node", "revoke", "n1")
        eventually(lambda: "refused the credential" in cluster["agent"].log.read_text())
