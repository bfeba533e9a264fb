"""The profile `s3`, as the manual starts it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.deployment.compose.stack import REPOSITORY, Stack, run
from tests.support.files import complete, noise


def test_files_go_through_garage_and_outlast_a_restart_and_a_restore(_engine, tmp_path):  # noqa: PT019
    section = (REPOSITORY / "docs/compose.md").read_text().partition("## An object store")[2]
    (data := tmp_path / "data").write_bytes(noise(20_000_000))
    with Stack(tmp_path) as stack:
        if base := os.environ.get("TESTBED_WHEELS") and os.environ["BASE_IMAGE"]:
            (context := tmp_path / "garage").mkdir()
            shutil.copy(Path(sys.executable).with_name("garage"), context)
            (context / "Dockerfile").write_text(f"FROM {base}\nCOPY garage /garage\n")
            run("docker", "build", "--tag", "stand-in/garage:test", context)
            stack.set(GARAGE_IMAGE="stand-in/garage:test")
        stack.start()
        run("sh", "-ec", re.search(r"```sh\n(.*?)```", section, re.S)[1], cwd=stack.clone)
        stack.await_nodes(3)

        def assert_fetched(name):
            stack.client.fetch(job, tmp_path / name)
            assert (tmp_path / name / "data").read_bytes() == data.read_bytes()

        script = (
            'mv data "$VOLERY_RESULTS_DIR"; ! env | grep AWS; test ! -e /etc/volery/bucket/config'
        )
        job = complete(stack.client, stack.client.submit(["sh", "-ec", script], send=data))
        assert_fetched("first")
        sizes = "find /var/lib/volery/data -type f -size +3M | wc -l"
        look = ("run", "--rm", "-T", "--no-deps", "--entrypoint", "sh", "objects-init", "-c", sizes)
        assert int(stack.compose(*look)) >= 4
        is_open = "import socket; print(socket.socket().connect_ex(('objects', {})) == 0)"
        ports = [stack.shell(f'python -c "{is_open.format(port)}"') for port in (3900, 3901, 3902)]
        assert ports == ["True\n", "False\n", "False\n"]

        stack.compose("down")
        stack.compose("up", "--wait")
        assert_fetched("after a restart")

        with (tmp_path / "backup").open("w+b") as backup:
            compose = ["docker", "compose"]
            saving = [*compose, "exec", "-T", "scheduler", "volery", "backup", "-"]
            subprocess.run(saving, cwd=stack.clone, stdout=backup, check=True)
            stack.compose("down")
            run("docker", "volume", "rm", f"{stack.name}_objects")
            stack.compose("up", "--wait")
            stack.compose("stop", "scheduler")
            backup.seek(0)
            stack.compose(
                "run", "--rm", "-T", "scheduler", "restore", "--replace", "-", stdin=backup
            )
        stack.compose("up", "--wait")
        assert_fetched("after a restore")
