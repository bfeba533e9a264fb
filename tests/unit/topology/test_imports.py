"""Agents and everyday commands do not load the numerical libraries."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "too_heavy"),
    [
        ("volery_services.agent.node.probe", "numpy"),
        ("volery_services.cli.watch.topology", "numpy"),
        ("volery.topology.fetch", "scipy"),
    ],
)
def test_light_modules_stay_light(module: str, too_heavy: str) -> None:
    check = f"import sys, {module}; sys.exit({too_heavy!r} in sys.modules)"

    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
