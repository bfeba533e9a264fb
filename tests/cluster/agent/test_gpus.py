import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import eventually
from volery import VoleryError
from volery_services.agent.node.gpus import offered
from volery_services.agent.node.nvml import Card

CARDS = [
    Card("GPU-aa00", ["GPU-aa00"]),
    Card("GPU-ab11", ["GPU-ab11"]),
    Card("GPU-dd33", ["MIG-ee00", "MIG-ee22"]),
]
SHOW_AND_STAY = 'echo "$CUDA_VISIBLE_DEVICES $PET_NPROC_PER_NODE"; exec sleep 1000'


@pytest.mark.parametrize(
    ("cards", "visible", "declared", "devices"),
    [
        (None, None, None, ""),
        (None, None, 2, "0 1"),
        (None, "3, 1,3", None, "3 1"),
        (None, "GPU-aa,MIG-GPU-dd33/1/0", None, "GPU-aa MIG-GPU-dd33/1/0"),
        (None, "NoDevFiles", None, ""),
        (CARDS, None, None, "GPU-aa00 GPU-ab11 MIG-ee00 MIG-ee22"),
        (CARDS, None, 1, "GPU-aa00"),
        (CARDS, None, 0, ""),
        (CARDS, "", None, ""),
        (CARDS, "1,0", None, "GPU-ab11 GPU-aa00"),
        (CARDS, "0,GPU-aa", None, "GPU-aa00"),
        (CARDS, "2", None, "MIG-ee00 MIG-ee22"),
        (CARDS, "MIG-ee22", None, "MIG-ee22"),
        (CARDS, "0,-1,1", None, "GPU-aa00"),
        (CARDS, "0,7,1", None, "GPU-aa00"),
        (CARDS, "GPU-a", None, ""),
    ],
)
def test_a_node_offers_each_device_that_it_may_use_once(cards, visible, declared, devices):
    assert offered(cards, visible, declared) == devices.split()


@pytest.mark.parametrize(("visible", "cause"), [(None, "4 NVML finds"), ("", "0 CUDA_VISIBLE")])
def test_more_cannot_be_declared_than_there_are(visible, cause):
    with pytest.raises(VoleryError, match=f"--gpus: 5 is more than the {cause}"):
        offered(CARDS, visible, 5)


@pytest.fixture
def driver(tmp_path):
    """The variables under which an agent loads the stand-in for NVIDIA's library."""
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVML needs a C compiler")
    source, library = Path(__file__).with_name("nvml.c"), tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def test_each_task_sees_devices_of_its_own_even_across_a_restart(cluster, driver):
    def start(**spec):
        job = cluster.client.submit(script=SHOW_AND_STAY, **spec)
        return job, eventually(lambda: cluster.output(job)).decode().strip()

    cluster.env.pop("CUDA_VISIBLE_DEVICES", None)
    cluster.configure(failed_after="60s", max_grace="60s")
    cluster.start_control_plane_as_one()
    cluster.start_nodes("n", cpus=8, env=driver)
    first, seen = start(gpus=1)
    assert seen == "GPU-aa00 1"
    assert start(gpus=2)[1] == "GPU-bb11,MIG-ee00 2"
    assert start(env={"CUDA_VISIBLE_DEVICES": "0"})[1] == ""

    cluster["n"].kill()
    cluster["n"].start()
    assert start(gpus=1)[1] == "MIG-ee22 1"

    cluster.client.cancel(first)
    assert start(gpus=1)[1] == "GPU-aa00 1"
