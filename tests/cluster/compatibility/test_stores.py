"""What each release stored opens whole, and the work in it goes on."""

import json
import shutil
import tarfile

import pytest

from tests.support.cluster import CONTROL_PLANE, Cluster
from tests.support.compatibility import sample
from tests.support.compatibility.record import RELEASES
from volery_services.bus.program import VARIABLE


@pytest.fixture(params=sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path):
    with tarfile.open(request.param / "store.tar.xz") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(tmp_path)
    return json.loads((request.param / "answers.json").read_text())


def as_far_as(known, found):
    """Without the fields that are new since."""
    if isinstance(known, dict) and isinstance(found, dict):
        return {name: as_far_as(known[name], found[name]) for name in known if name in found}
    if isinstance(known, list) and isinstance(found, list) and len(known) == len(found):
        return list(map(as_far_as, known, found))
    return found


def test_a_home_opens_and_its_queued_jobs_run(release, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_control_plane_as_one()
        client = cluster.client

        assert as_far_as(release, sample.answers(cluster)) == release
        assert cluster.output(1) == b"a\nbad\nc\n"
        assert client.fetch(1, tmp_path / "results").tasks == 3
        assert (tmp_path / "results/2/data.txt").read_text() == "sent along\n" * 1000
        url = {"VOLERY_URL": cluster.credential.url}
        assert b"cpus=2" in cluster.cli("whoami", env=cluster.as_user("bob") | url).stdout

        cluster.start_nodes("n1", env=url)
        assert cluster.node("n1").reason == "a new disk"
        client.resume("n1")

        outputs = [cluster.output(client.wait(job).id) for job in range(4, 8)]
        assert outputs == [b"checkpointed\n", b"sent along\n", b"line 03999\n", b"sent along\n"]
        assert client.submit(["true"]) == 8


@pytest.mark.slow
def test_a_team_is_refused_on_the_old_server_and_finds_all_on_the_new(
    release, tmp_path, old_server
):
    with Cluster(tmp_path) as cluster:
        refused = cluster.cli("up", env={VARIABLE: old_server})

        assert refused.returncode == 1
        assert b"has other users or nodes" in refused.stderr
        assert b"run `volery install-server`" in refused.stderr
        cluster.start_control_plane_as_one()
        assert as_far_as(release, sample.answers(cluster)) == release


@pytest.mark.slow
def test_a_backup_is_restored(release, tmp_path):
    shutil.rmtree(tmp_path / "home/bus")
    with Cluster(tmp_path) as cluster:
        cluster.start_bus()
        assert cluster.cli("restore", "backup").returncode == 0
        for name in CONTROL_PLANE:
            cluster.start(name)

        assert as_far_as(release, sample.answers(cluster)) == release
