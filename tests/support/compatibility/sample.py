"""A small cluster with one of everything that is stored, and what it then says about itself."""

import json
import tarfile

from tests.support.waiting import eventually
from volery import Client
from volery.transport.home import CLIENT_CREDENTIAL

KEEP_FOREVER = dict.fromkeys(("keep_jobs", "keep_output", "keep_files", "forget_nodes"), "3650d")
"""The longest that these settings allow. Ten years after a release, its sample expires."""
NAMED = {"key": None, "submit_dir": "/nowhere", "submit_path": "/usr/bin:/bin"}
SWEEP = 'echo "$VOLERY_ENTRY"; cp data.txt "$VOLERY_RESULTS_DIR"; [ "$VOLERY_ENTRY" != bad ]'
COUNT = """\
cd "$VOLERY_CHECKPOINT_DIR"
[ -e step ] && exec cat step
echo checkpointed > step
"$VOLERY_PYTHON" -m volery_services checkpoint && echo committed && exec sleep 600
"""
NOT_STATE = ("bus-1.lock", ".conf", ".sh", ".pid", ".sock")


def fill(cluster):
    """Submit the sample's jobs. Jobs 1 to 3 end. The others wait for the drained node."""
    cluster.configure(snapshot_after="8K", **KEEP_FOREVER)
    cluster.start_control_plane()
    cluster.add_user("bob", "--limit", "cpus=2")
    cluster.add_node("n1")
    cluster.start_nodes("n1", cpus=2, flags=["--label", "disk=ssd"])
    (data := cluster.folder / "data.txt").write_text("sent along\n" * 1000)
    client, lines = cluster.client, [f"line {number:05}" for number in range(4000)]

    client.wait(client.submit(script=SWEEP, each_line=["a", "bad", "c"], send=data, **NAMED))
    client.wait(client.submit(["echo", "from a gang"], ranks=2, **NAMED))
    client.cancel(client.submit(["true"], gpus=8, **NAMED))
    counting = client.submit(script=COUNT, kill_wait=0, **NAMED)
    eventually(lambda: cluster.output(counting))
    client.drain("n1", deadline=0, reason="a new disk")
    eventually(lambda: client.status(counting).state == "queued")
    client.submit(script='head -n1 "$VOLERY_PARENTS_DIR/1/0/data.txt"', after_any=1, **NAMED)
    client.cancel(client.submit(["echo", "{}"], each_line=lines, **NAMED), tasks="0-3998")
    client.submit(["head", "-n1", "data.txt"], send=data, **NAMED)
    cluster["n1"].stop()


def answers(cluster):
    """Return what the cluster reports, without the reasons that a later release may reword."""

    def said(*command):
        done = cluster.cli(*command, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with Client(cluster.home / CLIENT_CREDENTIAL, timeout_s=90) as client:
        jobs = [client.status(job.id).model_dump(mode="json") for job in client.jobs()]
        specs = [client.spec(job["id"]).model_dump(mode="json") for job in jobs]
        node = client.nodes()[0].model_dump(include={"name", "cpus", "labels"})
    for job in jobs:
        if job["state"] == "queued":
            del job["reason"]
    return {"jobs": jobs, "specs": specs, "node": node, "users": said("user", "list")}


def pack(cluster, archive):
    def anonymous(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        is_scratch = member.name.startswith("home/nodes/n1/") and "identity" not in member.name
        return None if is_scratch or member.name.endswith(NOT_STATE) else member

    with tarfile.open(archive, "w:xz") as tar:
        for name in ("home", "users", "nodes", "backup"):
            tar.add(cluster.folder / name, name, filter=anonymous)
