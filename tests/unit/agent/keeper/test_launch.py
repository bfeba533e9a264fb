"""The launch spec's stored form, and the keeper's start."""

import errno
import marshal
import subprocess

from volery_services.agent.keeper import launch
from volery_services.agent.keeper.launch import LaunchSpec
from volery_services.agent.pool.environment import bare_python

OF_RELEASE_0_1_0 = {
    "id": "a.0", "program": "true", "argv": ["true"], "cwd": "/", "env": {"A": "0", "B": "0"},
    "exec_cwd": None, "umask": None, "stdin": False, "leftover_s": 10.0, "ids": None,
    "walls": (["/hidden"], [], []), "mounts": None, "limits": (1.0, 0, 0), "output_cap": 9,
    "whole_output": False, "abandon_after_s": 60.0, "dies_with_agent": False, "output": None,
    "deadlines": {"kill_wait_s": 10.0}, "warn_signal": 0, "stands_by": False, "record": "{}",
    "folders": ["/scratch"], "cgroup": {"folders": {}}, "keeper": 7,
    "followers": [{"id": "b.0", "env": {"B": "1"}, "program": "x", "argv": ["x"], "output": None}],
}  # fmt: skip


def test_a_spec_of_release_0_1_0_is_read_and_written_under_the_same_names(tmp_path):
    (tmp_path / "order").write_bytes(marshal.dumps(OF_RELEASE_0_1_0))
    spec = LaunchSpec.read(str(tmp_path))

    assert (spec.sandbox[0], spec.keeper_pid, spec.task_ids) == (["/hidden"], 7, ["a.0", "b.0"])
    assert marshal.loads(spec.encode()).items() >= OF_RELEASE_0_1_0.items()
    second = spec.for_task(1)
    assert (second.task_ids, second.argv, second.env) == (["b.0"], ["x"], {"A": "0", "B": "1"})


def test_a_fault_of_the_node_carries_its_errno():
    end = launch.failure("cannot run a: b", OSError(errno.EMFILE, "c: d"), is_node_fault=True)

    assert (end["cause"], end["errno"]) == ("returned", errno.EMFILE)


def test_a_keeper_imports_nothing_that_would_slow_its_start():
    *python, _, packages = bare_python("keeper.main")
    script = "import sys; sys.path.append(sys.argv[1]); import volery_services.agent.keeper.main; "
    loaded = subprocess.check_output([*python, script + "print(*sys.modules)", packages], text=True)

    assert {"dataclasses", "typing", "re", "enum", "json", "volery"}.isdisjoint(loaded.split())
