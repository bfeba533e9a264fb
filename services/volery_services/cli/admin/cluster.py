"""The commands that run a cluster's services."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from volery.runtime.listening import DASHBOARD, Address
from volery.transport.home import find_home
from volery.wire import build
from volery_services.cli.admin.setup import Health, Port
from volery_services.cli.flags import named_as_flags, pairs

if TYPE_CHECKING:
    from volery_services.cli.hosting.agent import NodeOptions

app = typer.Typer()

_AGENT = "VOLERY_AGENT_"
_CPUS = "The CPUs that a node offers."
_MEMORY = "The memory that it offers."
_GPUS = "How many GPUs. Default: those that NVML finds."

Disk = Annotated[str | None, typer.Option(metavar="SIZE", help="Scratch. Default: what is free.")]
Bandwidth = Annotated[str | None, typer.Option(metavar="RATE", help="Default: its link's speed.")]
Resources = Annotated[
    list[str] | None, typer.Option(metavar="NAME=N", help="A counter for jobs. Repeatable.")
]
Labels = Annotated[list[str] | None, typer.Option(metavar="K=V", help="Repeatable.")]
Data = Annotated[
    list[str] | None, typer.Option(metavar="NAME[=PATH]", help="A data set it holds. Repeatable.")
]


class Service(StrEnum):
    BUS = "bus"
    SCHEDULER = "scheduler"
    DETECTOR = "detector"
    TOPOLOGY = "topology"
    STORE = "store"
    DASHBOARD = "dashboard"
    AGENT = "agent"


@app.command()
def serve(
    services: Annotated[list[Service], typer.Argument(metavar="SERVICE...", show_choices=True)],
    name: Annotated[
        str | None, typer.Option(envvar=_AGENT + "NAME", help="Default: as joined, or the host.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(envvar=_AGENT + "HOST", help="Default: the host name.")
    ] = None,
    cpus: Annotated[float | None, typer.Option(envvar=_AGENT + "CPUS", help=_CPUS)] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", envvar=_AGENT + "MEMORY", help=_MEMORY)
    ] = None,
    gpus: Annotated[int | None, typer.Option(envvar=_AGENT + "GPUS", help=_GPUS)] = None,
    disk: Disk = None,
    bandwidth: Bandwidth = None,
    resource: Resources = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="K=V", envvar=_AGENT + "LABELS", help="Repeatable.")
    ] = None,
    data: Data = None,
    address: Annotated[
        str | None, typer.Option(envvar=_AGENT + "ADDRESS", help="Where other nodes reach it.")
    ] = None,
    probe_port: Annotated[
        int, typer.Option(min=0, max=65535, envvar=_AGENT + "PROBE_PORT", help="UDP. 0 is any.")
    ] = 0,
    drain_on_exit: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            envvar=_AGENT + "DRAIN_ON_EXIT",
            help="When stopped, let work finish for this long, then hand it back.",
        ),
    ] = None,
    evict_on_exit: Annotated[
        bool, typer.Option("--evict-on-exit", help="Hand back its work when stopped.")
    ] = False,
    server: Annotated[int, typer.Option(help="Which of three bus servers to be.")] = 1,
    health: Health = None,
    dashboard: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS:PORT", envvar="VOLERY_DASHBOARD", help="For the page and /metrics."
        ),
    ] = str(DASHBOARD),
    dashboard_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="VOLERY_DASHBOARD_URL", help="The page's, if behind a proxy."
        ),
    ] = None,
) -> None:
    """Run services in this process: bus, scheduler, detector, topology, store, dashboard, agent."""
    from volery_services.cli.hosting import serving, supervisor

    listeners = serving.Listeners(
        Address.parse(health, "--health") if health else None,
        Address.parse(dashboard, "--dashboard"),
        dashboard_url,
    )
    node = _node_options(
        resource,
        label,
        data,
        name=name,
        host=host,
        cpus=cpus,
        memory=memory,
        gpus=gpus,
        disk=disk,
        bandwidth=bandwidth,
        address=address,
        probe_port=probe_port,
        drain_on_exit=drain_on_exit,
        evict_on_exit=evict_on_exit,
    )
    supervisor.until_stopped(serving.serve(find_home(), set(services), node, server, listeners))


@app.command()
def up(
    port: Port = None,
    nodes: Annotated[int, typer.Option(min=0, max=100, help="How many nodes to start.")] = 1,
    cpus: Annotated[float | None, typer.Option(help=_CPUS)] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help=_MEMORY)] = None,
    gpus: Annotated[int | None, typer.Option(help=_GPUS)] = None,
    disk: Disk = None,
    bandwidth: Bandwidth = None,
    resource: Resources = None,
    label: Labels = None,
    data: Data = None,
    dashboard: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS:PORT",
            envvar="VOLERY_DASHBOARD",
            help=f"Default: {DASHBOARD}, or a free port if that is taken.",
        ),
    ] = None,
) -> None:
    """Run a whole cluster on this machine, in the foreground.

    The sizes are those of each node. By default the nodes share out the machine's.
    """
    from volery_services.cli.hosting import local, supervisor

    each = _node_options(
        resource, label, data, cpus=cpus, memory=memory, gpus=gpus, disk=disk, bandwidth=bandwidth
    )
    page = Address.parse(dashboard, "--dashboard") if dashboard else None
    supervisor.until_stopped(local.up(find_home(), port, nodes, each, page))


def _node_options(
    resource: list[str] | None, label: list[str] | None, data: list[str] | None, **flags: object
) -> "NodeOptions":
    from volery_services.cli.hosting.agent import NodeOptions

    counts = pairs("--resource", resource)
    places = (text.partition("=") for text in data or ())
    with named_as_flags(NodeOptions.model_fields):
        return build(
            NodeOptions,
            resource={name: int(n) if n.isdecimal() else n for name, n in counts.items()},
            label=pairs("--label", label),
            data={name: path if has_path else None for name, has_path, path in places},
            **{name: value for name, value in flags.items() if value is not None},
        )
