import json
import os
import shutil
from dataclasses import dataclass

import pytest

from tests.cluster.agent.isolation.team import UNPRIVILEGED, Team, a_team
from tests.support import images
from tests.support.images import WITH_IMAGES, Layout, Registry
from volery_services.agent.keeper import landlock

MODES = ("plain", "accounts", "landlock")
LOGIN = "alice:open-sesame"
CACHE_BYTES = 32 << 20


@dataclass
class Site:
    """A team whose nodes run images in each mode of isolation, and its two registries."""

    team: Team
    layout: Layout
    public: Registry
    private: Registry
    shell: str
    """The name of an image that has only busybox."""

    def publish(self, name, *layers, **defaults):
        self.layout.image(name, images.busybox(), *layers, **defaults)
        return self.public.push(self.layout, name, name)

    def submit(self, script, on="accounts", user="alice", **fields):
        return self.team.submit(user, script, on=on, **{"image": self.shell} | fields)

    def run(self, script, on="accounts", user="alice", **fields):
        return self.team.run(user, script, on=on, **{"image": self.shell} | fields)

    def failure(self, on="accounts", user="alice", **fields):
        status = self.team.users[user].wait(self.submit("true", on, user, **fields))
        assert status.state == "failed", status.reason
        return status


@pytest.fixture(params=MODES)
def mode(request):
    if request.param == "landlock" and not landlock.is_available():
        pytest.skip("needs Landlock")
    return request.param


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    images.require_tools()
    folder = tmp_path_factory.mktemp("images")
    with (
        a_team(folder) as team,
        Registry(folder / "public") as public,
        Registry(folder / "private", LOGIN) as private,
    ):
        _start_nodes(team)
        site = Site(team, Layout(team.commons / "layout"), public, private, "")
        site.shell = site.publish("shell")
        yield site


def _start_nodes(team):
    (data := team.commons / "data").mkdir()
    (data / "set").write_text("the data set")
    env = WITH_IMAGES | {"VOLERY_CACHE_SIZE": f"{CACHE_BYTES}B"} | _describe_gpus(team.commons)
    flags, nodes = ("--data", f"numbers={data}", "--gpus", 2), ["plain", "accounts"]
    team.start_node("plain", *flags, env=env | {"VOLERY_RUN_AS": "agent"})
    team.start_node("accounts", *flags, env=env)
    if landlock.is_available():
        _start_unprivileged(team, flags, env)
        nodes.append("landlock")
    for name in nodes:
        team.cluster[name].wait_for_log("joined")
        assert team.cluster.node(name).image_problem == ""


def _start_unprivileged(team, flags, env):
    box = team.commons / "box"
    for name in ("home", "secrets", "cleaned"):
        (box / name).mkdir(parents=True)
    shutil.copy(team.cluster.home / "agent.json", box / "secrets")
    for path in box.rglob("*"):
        os.chown(path, UNPRIVILEGED, UNPRIVILEGED)
    own = {"HOME": "home", "CREDENTIALS": "secrets", "HIDE": "secrets", "CLEAN": "cleaned"}
    env = env | {f"VOLERY_{name}": str(box / place) for name, place in own.items()}
    ids = (f"--reuid={UNPRIVILEGED}", f"--regid={UNPRIVILEGED}", "--clear-groups")
    team.start_node("landlock", *flags, env=env, prefix=("setpriv", *ids))


def _describe_gpus(commons):
    """Write a CDI file like nvidia-ctk's, for two GPUs that are /dev/zero and /dev/full."""
    (folder := commons / "cdi").mkdir()
    (driver := folder / "libcuda.so.550.1").write_text("the driver")
    (folder / "libcuda.so.1").symlink_to(driver.name)
    devices = [
        {"name": str(n), "containerEdits": {"deviceNodes": [node]}}
        for n, name in enumerate(("zero", "full"))
        for node in [{"path": f"/dev/nvidia{n}", "hostPath": f"/dev/{name}"}]
    ]
    mount = {"hostPath": str(driver), "containerPath": f"/usr/lib/{driver.name}", "options": ["ro"]}
    link = ["nvidia-cdi-hook", "create-symlinks", "--link", f"{driver.name}::/usr/lib/libcuda.so"]
    shared = {"env": ["DRIVER=550"], "mounts": [mount], "hooks": [{"args": link}]}
    description = {"kind": "nvidia.com/gpu", "devices": devices, "containerEdits": shared}
    (folder / "nvidia.json").write_text(json.dumps({"cdiVersion": "0.5.0"} | description))
    return {"VOLERY_CDI_DIRS": str(folder), "CUDA_VISIBLE_DEVICES": "0,1"}
