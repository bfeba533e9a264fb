"""Real limits for the processes under test. Each skips the test where it cannot be had."""

import contextlib
import secrets
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import eventually


@contextlib.contextmanager
def small_disk(folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def cgroup(cpu_quota, memory_bytes):
    """Make v1 cgroups under our own, and give the command prefix that enters them."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
    limits = {"cpu": ("cfs_quota_us", cpu_quota), "memory": ("limit_in_bytes", memory_bytes)}
    with contextlib.ExitStack() as stack:
        enter = ""
        for name, (file, value) in limits.items():
            try:
                group = Path("/sys/fs/cgroup", name, own[name], f"volery-{secrets.token_hex(4)}")
                group.mkdir()
                stack.callback(eventually, lambda group=group: _remove(group))
                (group / f"{name}.{file}").write_text(str(value))
            except (KeyError, OSError):
                pytest.skip("needs root and cgroup v1")
            enter += f"echo $$ > {group}/cgroup.procs; "
        yield ("sh", "-c", f'{enter}exec "$@"', "sh")


def _remove(group):
    for folder in (*group.glob("volery-*"), group):
        with contextlib.suppress(OSError):
            folder.rmdir()
    return not group.exists()
