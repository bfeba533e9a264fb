"""Runs a whole cluster on this machine: the bus, and each service as a child process."""

import asyncio
import contextlib
import math
import os
import sys
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import structlog

from volery.client.asynchronous import AsyncClient
from volery.conditions import Condition
from volery.errors import VoleryError
from volery.messages.profile import DEFAULT_POOL
from volery.messages.spec import JobSpec
from volery.messages.status import NodeState
from volery.runtime import logs
from volery.runtime.listening import DASHBOARD, Address, listen
from volery.transport.home import CLIENT_CREDENTIAL
from volery.units import Rate, Size
from volery_services.agent.node import capacity, gpus
from volery_services.agent.node.ports import PortReservations
from volery_services.bus.plan import Plan
from volery_services.bus.server import configure
from volery_services.cli.hosting.serving import CONTROL_PLANE
from volery_services.cli.hosting.settings import NodeOptions, Settings
from volery_services.cli.hosting.supervisor import ChildCommand, Supervisor

log = structlog.get_logger()

_WATCH_S = 0.05
_READY_S = 120


async def up(
    home: Path, port: int | None, nodes: int, options: NodeOptions, dashboard: Address | None
) -> None:
    settings = Settings.load(home)  # Report a mistake once here, and not from each child.
    credential = configure(home, port)
    if nodes and not Plan.read(home).shared_agent:
        remedy = "use `--nodes 0`, or run `volery init --shared-agent`"
        raise VoleryError("conflict", f"each node here needs a credential of its own; {remedy}")
    agents = _agents(nodes, _with_equal_shares(options, nodes, home, settings))
    with PortReservations() as ports:
        page = dashboard or _dashboard_address(ports)
        control = [[service] for service in CONTROL_PLANE] + [["dashboard", f"--dashboard={page}"]]
        async with Supervisor() as supervisor:
            await _start_cluster(supervisor, home, control, agents)
            supervisor.start("up", partial(_log_when_ready, home, credential.url, nodes, page))
            await supervisor.wait_for_any()


def _dashboard_address(ports: PortReservations) -> Address:
    """Reserve the default port or a free one, so that two starting clusters do not collide."""
    if ports.hold(DASHBOARD.port):
        with contextlib.suppress(VoleryError), listen(DASHBOARD, "--dashboard"):
            return DASHBOARD
    return DASHBOARD._replace(port=ports.pick(DASHBOARD.host))


@contextlib.asynccontextmanager
async def temporary_cluster(home: Path, spec: JobSpec) -> AsyncIterator[None]:
    """Run a cluster that is just big enough for this job during the block, logging only errors.

    It unsets the variables that name another cluster, for the rest of this process's life.
    """
    os.environ.setdefault("VOLERY_LOG_LEVEL", "error")
    for variable in ("VOLERY_FILE_STORE_SIZE", "VOLERY_FILE_QUOTA"):
        os.environ.setdefault(variable, "100T")  # Nobody could raise them while results wait.
    for variable in ("VOLERY_URL", "VOLERY_CREDENTIALS"):
        os.environ.pop(variable, None)
    logs.configure()
    nodes = spec.nodes or spec.replicas or 1
    agents = _agents(nodes, _sized_for(spec, nodes, home))
    control = [["scheduler", "detector", "store"], *([["topology"]] if nodes > 1 else [])]
    with PortReservations() as ports:
        configure(home, ports.pick("127.0.0.1"))
        async with Supervisor() as supervisor:
            await _start_cluster(supervisor, home, control, agents)
            yield


async def _start_cluster(
    supervisor: Supervisor, home: Path, control: list[list[str]], agents: list[ChildCommand]
) -> None:
    """Start the bus, the control plane and then the agents, so that the agents stop first."""
    env = {**os.environ, "VOLERY_HOME": str(home)}
    env.pop("VOLERY_HEALTH", None)  # The children could not all listen there.
    for number in range(1, Plan.read(home).servers + 1):
        await supervisor.start_bus(home, number)
    supervisor.start_processes([_serve(words, {}, restarts=True) for words in control], env)
    # Only the store may have the object store's credentials.
    supervisor.start_processes(agents, {n: v for n, v in env.items() if not n.startswith("AWS_")})


def _serve(arguments: list[str], env: dict[str, str], *, restarts: bool) -> ChildCommand:
    argv = [sys.executable, "-P", "-m", "volery_services", "serve", *arguments]
    return ChildCommand(arguments[0], argv, env, restarts)


def _with_equal_shares(
    options: NodeOptions, nodes: int, home: Path, settings: Settings
) -> NodeOptions:
    """Fill in the sizes that were not given with each node's equal share of the machine."""
    parts = max(nodes, 1)
    shares = {
        "cpus": max(1, math.floor(capacity.cpus() / parts)),
        "memory": Size(capacity.memory_to_offer() // parts),
        "disk": Size(capacity.disk_bytes(home, settings.min_free_disk) // parts),
    }
    unset = {name: share for name, share in shares.items() if getattr(options, name) is None}
    return options.model_copy(update=unset)


def _sized_for(spec: JobSpec, nodes: int, home: Path) -> NodeOptions:
    """Size the nodes for the job. CPUs can be made up, but other shortages raise an error."""
    ranks = spec.ranks or 1
    wanted = NodeOptions(
        cpus=max(capacity.cpus(), round(spec.cpus * ranks, 3)),
        gpus=None if spec.gpus else 0,
        bandwidth=Rate(spec.bandwidth * ranks),
        resource={name: count * ranks for name, count in spec.resource.items()},
        pool=spec.pool or DEFAULT_POOL,
    )
    options = _with_equal_shares(wanted, nodes, home, Settings.load(home))
    labels = capacity.labels() | gpus.discover(options.gpus).labels
    conditions_met = (Condition.parse(text).is_met_by(labels) for text in spec.conditions)
    is_lacking = {
        "--memory": spec.memory * ranks > (options.memory or 0),
        "--disk": spec.disk * ranks > (options.disk or 0),
        "--gpus": spec.gpus * ranks * nodes > len(gpus.find(options.gpus)),
        "--require": not (spec.require.items() <= labels.items() and all(conditions_met)),
        "--node": bool(spec.node),
        "--require-data": bool(spec.require_data),
    }
    if flags := ", ".join(flag for flag, lacks in is_lacking.items() if lacks):
        message = f"{flags}: a temporary cluster cannot offer that; declare it to `volery up`"
        raise VoleryError("invalid", message)
    return options


def _agents(count: int, options: NodeOptions) -> list[ChildCommand]:
    plain = options.model_dump(mode="json", include={"cpus", "memory", "disk", "bandwidth", "pool"})
    flags = [f"--{name}={value}" for name, value in plain.items() if value is not None]
    for name in ("resource", "label", "data"):
        for key, value in getattr(options, name).items():
            flags.append(f"--{name}={key}" + ("" if value is None else f"={value}"))
    devices = gpus.find(None if options.gpus is None else options.gpus * count)
    return [
        _serve(
            ["agent", "--name", name, "--host", name, *flags, "--evict-on-exit"],
            {gpus.VISIBLE: ",".join(devices[index::count])},
            restarts=False,  # A dead node stays dead, as in a real cluster.
        )
        for index, name in enumerate(f"node-{number + 1}" for number in range(count))
    ]


async def _log_when_ready(home: Path, url: str, nodes: int, page: Address) -> None:
    async with AsyncClient(home / CLIENT_CREDENTIAL, timeout_s=_READY_S) as client:
        absent = (NodeState.FAILED, NodeState.UNREACHABLE)
        while sum(node.state not in absent for node in await client.nodes()) < nodes:  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_S)
    log.info("the cluster is up; try `volery run -- hostname`", url=url, nodes=nodes)
    log.info("log in to the dashboard with `volery dashboard`", url=page.url)
    await asyncio.Future()
