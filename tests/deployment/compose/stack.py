"""The shipped Compose file, brought up from a copy of the working tree as a user would."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from testcontainers.compose import DockerCompose

from tests.support.paths import ROOT
from tests.support.ports import claim_ports
from tests.support.waiting import eventually
from volery import Client
from volery_services.agent.node.capacity import offer_of

REPOSITORY = ROOT
VOLERY = Path(sys.executable).with_name("volery")
AGENT_CPUS, AGENT_MEMORY = 1.5, 800 << 20
OFFERED_MEMORY = offer_of(AGENT_MEMORY)

_CLONED = ("Dockerfile", ".dockerignore", "docker-compose.yml", "pyproject.toml", "README.md")


def why_no_engine():
    if not shutil.which("docker"):
        return "docker is not installed"
    for question in (["compose", "version"], ["version"]):
        asked = subprocess.run(["docker", *question], capture_output=True, text=True)
        if asked.returncode:
            return asked.stderr.strip().partition("\n")[0]
    return None


def run(*command, **options):
    """Its stdout. It must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


class Stack:
    """Its name, images and ports are its own, so a real cluster on the same engine is safe."""

    def __init__(self, folder, source=REPOSITORY):
        self.name = f"volery-test-{secrets.token_hex(4)}"
        self.folder, self.clone, self.home = folder, folder / "clone", folder / "home"
        self.image, self.agent_image = f"{self.name}:base", f"{self.name}:agent"
        self.port, self._claim = claim_ports()
        self.url = f"tls://127.0.0.1:{self.port}"
        self.dashboard = f"http://127.0.0.1:{self.port + 1}"
        self.containers = DockerCompose(self.clone)
        self.client = None

        self.check_out(source)
        if wheels := os.environ.get("TESTBED_WHEELS"):
            shutil.copytree(wheels, self.clone / "wheels")
        self.set(
            COMPOSE_PROJECT_NAME=self.name,
            VOLERY_IMAGE=self.image,
            BUS_PORT=self.port,
            DASHBOARD_PORT=self.port + 1,
            AGENT_CPUS=AGENT_CPUS,
            AGENT_MEMORY=AGENT_MEMORY,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.client:
            self.client.close()
        for command in ("logs --tail 30", "kill", "down --volumes"):
            subprocess.run(["docker", "compose", *command.split()], cwd=self.clone)
        subprocess.run(["docker", "rmi", self.image, self.agent_image], capture_output=True)
        self._claim.close()

    def check_out(self, source):
        for name in ("shared", "services", "deploy"):
            shutil.rmtree(self.clone / name, ignore_errors=True)
            if (source / name).exists():
                shutil.copytree(source / name, self.clone / name)
        for file in (*(source / name for name in _CLONED), *source.glob("*.lock")):
            shutil.copy(file, self.clone)

    def start(self):
        self.containers.start()
        credential = self.compose("run", "--rm", "-T", "admin", "credential")
        self.volery("connect", "--url", self.url, "-", input=credential)
        self.client = Client(self.home / "client.json")

    def set(self, **variables):
        with (self.clone / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())

    def compose(self, *arguments, **options):
        return run("docker", "compose", *arguments, cwd=self.clone, **options)

    def inspect(self, *services):
        ids = self.compose("ps", "--all", "--quiet", *services).split()
        return json.loads(run("docker", "inspect", *ids))

    def volery(self, *arguments, home=None, **options):
        """The command line on the host."""
        env = os.environ | {"VOLERY_HOME": str(home or self.home)}
        return run(VOLERY, *arguments, env=env, cwd=self.folder, **options)

    def output(self, job):
        return b"".join(chunk.data for chunk in self.client.logs(job)).decode()

    def shell(self, script):
        """What a job prints, that must complete."""
        job = self.client.wait(self.client.submit(["sh", "-c", script]))
        assert job.state == "completed", f"{job.reason}\n{self.output(job.id)}"
        return self.output(job.id)

    def start_waiting_job(self, gate, **options):
        """A running job that completes once /data/GATE is there."""
        script = f"echo started; until [ -e /data/{gate} ]; do sleep 0.5; done"
        job = self.client.submit(["sh", "-c", script], **options)
        eventually(lambda: "started" in self.output(job), every_s=0.2)
        return job

    def finish(self, gate, job):
        self.compose("exec", "-T", "agent", "touch", f"/data/{gate}")
        status = self.client.wait(job)
        assert status.state == "completed", status.reason
        return status

    def starts(self, *services):
        return {each["Id"]: each["State"]["StartedAt"] for each in self.inspect(*services)}

    def await_nodes(self, count):
        """The nodes in service, by name, once there are that many."""

        def in_service():
            nodes = {n.name: n for n in self.client.nodes() if n.state in ("available", "busy")}
            return len(nodes) == count and nodes

        return eventually(in_service, every_s=0.2)
