import pytest

from volery.messages.stored_job import StoredJob
from volery_services.agent.pool import environment


@pytest.mark.parametrize(
    ("fields", "threads"),
    [
        ({"command": ("torchrun", "train.py"), "gpus": 4}, "2"),
        ({"command": ("torchrun", "--nproc-per-node=8", "train.py")}, "1"),
        ({"command": ("./solver.sh",), "launch": "first"}, "1"),
        ({"script": "mpirun ./solver"}, "1"),
        ({"command": ("python", "train.py"), "gpus": 4}, "8"),
    ],
)
def test_a_launchers_workers_share_the_cpus(fields, threads):
    assert environment.thread_counts(StoredJob(**fields), 8)["OMP_NUM_THREADS"] == threads


def test_a_locale_that_the_node_lacks_becomes_utf8_and_is_never_a_path():
    given = {"LANG": "xx_YY.UTF-8", "LC_TIME": "/usr/lib/locale/C.utf8", "LC_COLLATE": "C"}

    assert environment.with_locale({"LC_ALL": "C", "TZ": "UTC"}, given) == {
        **dict.fromkeys(("LANG", "LC_TIME"), "C.UTF-8"),
        "LC_COLLATE": "C",
        "TZ": "UTC",
    }
