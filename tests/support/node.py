"""Sets up the Node.js examples."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT


def install_examples(folder):
    """Copy the examples into `folder` with their packages, and return where they are."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js is not installed")
    example = shutil.copytree(ROOT / "examples/node", folder / "node")
    if modules := os.environ.get("TESTBED_NODE_MODULES"):
        shutil.copytree(modules, example / "node_modules", dirs_exist_ok=True)
    else:
        subprocess.run(["npm", "install", "--silent", "--no-audit"], cwd=example, check=True)
    return example
