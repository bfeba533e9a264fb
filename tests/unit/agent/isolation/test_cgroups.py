"""Which cgroups an agent will touch. Plain folders stand in for those of v2."""

import os
import subprocess

import pytest

from volery_services.agent.isolation import cgroups, findings
from volery_services.agent.node import capacity


@pytest.fixture
def own(tmp_path, monkeypatch):
    (folder := tmp_path / "unit").mkdir()
    (folder / "cgroup.controllers").write_text("cpu io memory pids\n")
    (folder / "cgroup.procs").write_text(f"{os.getpid()}\n")
    monkeypatch.setattr(capacity, "own_cgroups", lambda *_: {"": folder})
    monkeypatch.setattr(cgroups, "_SYSTEMD", tmp_path / "systemd")
    return folder


def test_an_agent_alone_in_its_cgroup_makes_way_for_limits(own):
    assert findings.check_limits("auto")[0].mode == "cgroup v2"
    assert not (own / "volery-agent").exists()

    findings.check_limits("auto", claim=True)

    assert (own / "volery-agent/cgroup.procs").read_text() == str(os.getpid())
    assert (own / "cgroup.subtree_control").read_text() == "+memory +cpu +pids"


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("cgroup.procs", "1\n", "has other processes in it"),
        ("cgroup.controllers", "memory pids\n", "has not been given the controller cpu"),
        ("../systemd/running", "", "systemd has not delegated"),
    ],
)
def test_a_cgroup_that_is_not_the_agents_to_divide_is_left_alone(own, file, text, cause):
    (own / file).parent.mkdir(exist_ok=True)
    (own / file).write_text(text)

    found, finding = findings.check_limits("auto", claim=True)

    assert found.mode == "watched"
    assert cause in finding.text
    assert sorted(os.listdir(own)) == ["cgroup.controllers", "cgroup.procs"]


def test_a_stranger_that_arrives_meanwhile_is_not_moved(own):
    found = cgroups.find("auto")
    (own / "cgroup.procs").write_text("1\n")

    cgroups.claim(found)

    assert not (own / "volery-agent").exists()


def test_only_the_cgroups_of_dead_keepers_are_swept(own):
    found = cgroups.find("auto")
    with subprocess.Popen(["true"]) as dead:
        pass
    found.make(os.getpid(), "live")
    for foreign in (f"volery-1-{dead.pid}-elsewhere-rank", "volery-agent", "hold"):
        (own / foreign).mkdir()
    before = set(own.iterdir())
    found.make(dead.pid, "dead")

    found.sweep()

    assert set(own.iterdir()) == before
