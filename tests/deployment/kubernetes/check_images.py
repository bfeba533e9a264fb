"""Jobs in images, on agents that are pods."""

import os

from tests.deployment.kubernetes.release import Release, until
from tests.support import images


def test_both_kinds_of_agent_run_images_with_the_value_and_say_so_without(tmp_path):
    images.require_tools()
    layout = images.Layout(tmp_path / "layout")
    layout.image("shell", images.busybox())
    os.chmod(layout.folder, 0o755)
    agent = {
        "volumes": [{"name": "layout", "hostPath": {"path": str(layout.folder)}}],
        "volumeMounts": [{"name": "layout", "mountPath": "/layout", "readOnly": True}],
    }
    pools = {"root": {"runImages": True}, "plain": {"runImages": True, "runAsRoot": False}}
    script = "id -u; volery checkpoint; test -e /etc/volery || echo hidden"
    with Release(tmp_path, "images", pod_security="privileged") as release:
        release.deploy({"agent": agent, "pools": pools})
        release.connect()
        until(lambda: len(release.query("nodes")) == 3)
        problems = {node["pool"]: node["image_problem"] for node in release.query("nodes")}
        assert problems == {"default": "the setting `images` is off", "root": "", "plain": ""}

        for pool, uid in (("root", "2000000000"), ("plain", "10001")):
            flags = ("--pool", pool, "--image", "oci:/layout:shell")
            assert release.volery("run", *flags, "--", "sh", "-ec", script).split() == [
                uid,
                "hidden",
            ]
