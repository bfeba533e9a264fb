"""With the shipped override, agents in containers run jobs in images."""

import urllib.request

from tests.support import images
from tests.support.waiting import eventually

WITH_IMAGES = "docker-compose.yml:deploy/compose/images.yml"


def test_agents_run_images_only_with_the_override(stack):
    images.require_tools()
    (layout := images.Layout(stack.folder / "layout")).image("shell", images.busybox())
    script = """mkdir /www; { id -u; grep CapEff /proc/self/status; ls /etc/volery; } >/www/a 2>&1
        volery checkpoint; httpd -p 127.0.0.1:8080 -h /www; echo up; sleep 1000"""
    stack.compose("cp", layout.folder, "agent:/data/layout")
    job = stack.client.submit(["sh", "-c", script], image="oci:/data/layout:shell")
    assert "cannot run images, as the setting `images` is off" in stack.client.status(job).reason

    stack.set(COMPOSE_FILE=WITH_IMAGES)
    try:
        stack.compose("up", "--wait")
        assert [it.image_problem for it in stack.await_nodes(3).values()] == [""] * 3
        eventually(lambda: stack.output(job) or stack.client.status(job).ended_at, every_s=0.2)
        assert stack.output(job) == "up\n", stack.client.status(job).reason
        with stack.client.port_forward(job, 8080) as forward:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = direct.open(f"http://127.0.0.1:{forward.port}/a").read().decode()
        through_exec = stack.client.exec(job, ["cat", "/www/a"]).communicate().stdout.decode()
    finally:
        stack.client.cancel(job)
        stack.set(COMPOSE_FILE="docker-compose.yml")
        stack.compose("up", "--wait")
        stack.await_nodes(3)

    assert page == through_exec
    assert page.split()[:3] == ["20000", "CapEff:", "0" * 16]
    assert "/etc/volery: No such file" in page
