"""Runs each file of checks inside a sandbox with real namespaces and real delay."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

HERE, BEDS = Path(__file__).parent, ROOT / "tests" / "testbeds"
TOOLS = ("unshare", "ip", "bridge", "nft", "vde_switch", "wirefilter")


@pytest.mark.parametrize("file", ["two_racks.py", "launchers.py", "plain_hosts.py"])
def test_on_two_racks(file: str, tmp_path: Path) -> None:
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    if missing := [tool for tool in TOOLS if not shutil.which(tool, path=env["PATH"])]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    sandbox = ["bash", BEDS / "sandbox.sh"]
    trial = ["sh", "-c", "ip tuntap add t mode tap && nft add table bridge t"]
    if refusal := subprocess.run([*sandbox, *trial], env=env, capture_output=True).stderr:
        pytest.skip(f"this machine allows no test bed: {refusal.decode().strip()}")
    checks = ["-m", "pytest", "-xq", "-rPs", "--basetemp", tmp_path / "bed", HERE / file]

    finished = subprocess.run(
        [*sandbox, "bash", BEDS / "with-racks.sh", sys.executable, *checks], env=env, timeout=230
    )

    assert finished.returncode == 0
