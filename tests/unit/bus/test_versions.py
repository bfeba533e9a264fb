"""Which versions of nats-server may run which clusters. No server runs."""

import os
import subprocess

import pytest

from tests.support.commands import volery
from tests.support.programs import write_stand_in
from volery import VoleryError
from volery_services.bus import versions
from volery_services.bus.plan import Plan

REMEDY = "run `volery install-server`"


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"servers": 3}, "three servers"),
        ({"alias": ("head.test",)}, "other machines"),
        ({"advertise": ("head.test",)}, "other machines"),
        ({"listen": "0.0.0.0"}, "other machines"),
        ({"monitor": "0.0.0.0:8222"}, "--monitor"),
    ],
)
def test_sharing_takes_2_10_23(tmp_path, plan, cause):
    with pytest.raises(VoleryError, match=f"{cause}.* 2.10.22 .*{REMEDY}"):
        versions.check((2, 10, 22), Plan(**plan), tmp_path)

    versions.check((2, 10, 23), Plan(**plan), tmp_path)
    versions.check((2, 10, 22), Plan(monitor="[::1]:8222"), tmp_path)


@pytest.mark.parametrize(
    ("version", "code"),
    [
        ("2.9.25", 1),
        ("2.10.3", 1),
        ("2.10.22", 1),
        ("2.10.23", 0),
        ("2.16.0-RC.1", 0),
        ("3.0.0", 0),
    ],
)
def test_the_script_for_the_official_image_refuses_an_old_one(tmp_path, version, code):
    volery(home := tmp_path / "home", "init")
    programs = write_stand_in(tmp_path / "bin", version).parent
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}

    done = subprocess.run(["sh", home / "bus/server-1.sh"], env=env, capture_output=True)

    assert (done.returncode, b"volery install-server" in done.stderr) == (code, bool(code))
