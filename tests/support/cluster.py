"""A real cluster on loopback: nats-server and each service as a process of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import processes
from tests.support.ports import claim_ports
from tests.support.waiting import eventually
from volery import Client
from volery.messages import subjects
from volery.transport.home import AGENT_CREDENTIAL, CLIENT_CREDENTIAL, Credential
from volery_services.agent.isolation import tmpdir
from volery_services.bus.setup import initialise, revise

VOLERY = [sys.executable, "-m", "volery_services"]
CONTROL_PLANE = ("scheduler", "detector", "store")


class Service:
    """One `volery` process, with its log in a file."""

    def __init__(self, arguments, env, log, prefix=()):
        self.arguments, self.env, self.log, self.prefix = arguments, env, log, prefix
        self.start()

    def start(self):
        self._log_start = self.log.stat().st_size if self.log.exists() else 0
        with self.log.open("ab") as log:
            self.process = psutil.Popen(
                [*self.prefix, *VOLERY, *self.arguments],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def lines(self):
        """What it has written since its latest start."""
        return self.log.read_bytes()[self._log_start :].decode().split("\n")[:-1]

    def events(self):
        return [json.loads(line)["event"] for line in self.lines() if line.startswith("{")]

    def wait_for_log(self, event):
        eventually(lambda: event in self.events() or self.process.poll() is not None)
        assert event in self.events(), self.lines()

    @property
    def leads(self):
        roles = [event for event in self.events() if event in ("leading", "standing by")]
        return self.process.poll() is None and roles[-1:] == ["leading"]

    def signal(self, number):
        """Signal this process alone."""
        self.process.send_signal(number)

    def signal_tree(self, number):
        processes.send([self.process, *self.process.children(recursive=True)], number)

    def kill(self):
        """`kill -9` of this process alone. A bus takes its nats-server with it."""
        servers = [p for p in self.process.children() if "bus" in self.arguments]
        processes.send([*servers, self.process], signal.SIGKILL)
        self.process.wait()
        psutil.wait_procs(servers)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class Cluster:
    def __init__(self, folder: Path, servers=1, **plan):
        """`plan` has any further flags of `volery init`."""
        self.folder = folder
        self.home = folder / "home"
        self.port, self._claim = claim_ports()
        self.env = {**os.environ, "VOLERY_HOME": str(self.home), "VOLERY_RUN_AS": "agent"}
        self.env["VOLERY_IMAGES"] = "false"  # Otherwise each agent runs an image as it starts.
        self.services: dict[str, Service] = {}
        self._client = None
        initialise(self.home, revise(self.home, port=self.port, servers=servers, **plan))

    def __enter__(self):
        return self

    def close(self):
        if self._client:
            self._client.close()
        processes.kill_all(lambda: processes.descendants_mentioning(str(self.home)))
        for keeper in self.home.glob("nodes/*/keepers/*"):  # Its agent had no time to.
            tmpdir.remove_link(keeper)
        self._claim.close()

    def __exit__(self, *_):
        self.close()
        for name, service in self.services.items():
            print(f"--- {name}", *service.log.read_text().splitlines()[-30:], sep="\n")
        crashed = [name for name, s in self.services.items() if "Traceback" in s.log.read_text()]
        assert not crashed

    def __getitem__(self, name):
        return self.services[name]

    @property
    def credential(self):
        return Credential.read(self.home / CLIENT_CREDENTIAL)

    @property
    def client(self):
        self._client = self._client or Client(self.home / CLIENT_CREDENTIAL, timeout_s=90)
        return self._client

    def configure(self, **settings):
        """Write `volery.toml`, for the services that start from now on."""
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        (self.home / "volery.toml").write_text("".join(lines))

    def start(self, name, *arguments, env=None, prefix=()):
        """Run `volery ARGUMENTS`, by default `volery serve NAME`, in the background."""
        arguments = [str(argument) for argument in arguments or ("serve", name)]
        log = self.folder / f"{name}.log"
        self.services[name] = Service(arguments, self.env | (env or {}), log, prefix)
        return self.services[name]

    def start_bus(self):
        servers = range(1, len(self.credential.servers) + 1)
        names = ["bus"] if len(servers) == 1 else [f"bus-{number}" for number in servers]
        for number, name in enumerate(names, start=1):
            self.start(name, "serve", "bus", "--server", number)
        for name in names:
            self[name].wait_for_log("bus is listening")

    def start_control_plane(self, *services):
        """The bus, and these services or else all but topology."""
        self.start_bus()
        for name in services or CONTROL_PLANE:
            self.start(name)

    def start_control_plane_as_one(self):
        """The bus, and the services in one process: quicker, if the test harms none of them."""
        self.start_bus()
        self.start("control", "serve", *CONTROL_PLANE)

    def start_node(self, name, *flags, cpus=1, host=None, env=None, prefix=()):
        """Start an agent without waiting for it to join."""
        flags = ("--name", name, "--host", host or name, "--cpus", cpus, *flags)
        if (own := self._credentials("node", name)).exists():
            env = {"VOLERY_CREDENTIALS": str(own)} | (env or {})
        return self.start(name, "serve", "agent", *flags, env=env, prefix=prefix)

    def start_nodes(self, *names, flags=(), **options):
        for name in names:
            self.start_node(name, *flags, **options)
        for name in names:
            self[name].wait_for_log("joined")

    def add_user(self, name, *flags):
        """`volery user add`, which needs a scheduler. Returns the credential's file."""
        return self._admit("user", name, flags, CLIENT_CREDENTIAL)

    def add_node(self, name, *flags):
        """`volery node add`. `start_node(name)` then uses that credential, not the shared one."""
        return self._admit("node", name, flags, AGENT_CREDENTIAL)

    def as_user(self, name):
        """The `env` under which a command runs as an added user."""
        return {"VOLERY_CREDENTIALS": str(self._credentials("user", name))}

    def _credentials(self, kind, name):
        return self.folder / f"{kind}s" / subjects.token(name)

    def _admit(self, kind, name, flags, file):
        (folder := self._credentials(kind, name)).mkdir(parents=True, exist_ok=True)
        done = self.cli(kind, "add", name, *flags, "--to", folder / file)
        assert done.returncode == 0, done.stderr.decode()
        return folder / file

    def node_processes(self, name):
        """The node's agent, its keepers and their tasks, even if they have lost their parent."""
        folder = self.home / "nodes" / subjects.token(name)
        agent = [self[name].process] if self[name].process.poll() is None else []
        return agent + processes.descendants_mentioning(f"{folder}/")

    def kill_node(self, name):
        processes.kill_all(lambda: self.node_processes(name))

    def node(self, name):
        return next(node for node in self.client.nodes() if node.name == name)

    def wait_for_committee(self, *names):
        """Wait until these nodes are each other's committee. A lone node's work does not move."""
        eventually(lambda: all(self.node(name).committee == sorted(names) for name in names))

    def running_on(self, job, attempt=1):
        """Wait until this attempt of the job runs, and return its first node."""

        def nodes():
            attempts = self.client.status(job).attempts
            return [a.nodes[0] for a in attempts if (a.attempt, a.state) == (attempt, "running")]

        return eventually(nodes)[0]

    def output(self, job, stream="stdout", **options):
        return b"".join(c.data for c in self.client.logs(job, **options) if c.stream == stream)

    def cli(self, *arguments, env=None, cwd=None, stdin=None):
        """Run a command to its end. Its stdout and stderr are bytes."""
        return subprocess.run(
            [*VOLERY, *map(str, arguments)],
            env=self.env | (env or {}),
            cwd=cwd or self.folder,
            **({"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin}),
            capture_output=True,
            timeout=120,
        )
