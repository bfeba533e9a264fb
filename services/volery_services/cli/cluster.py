"""The commands that run a cluster's services."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from volery.home import find_home
from volery.wire import build
from volery_services.cli.flags import named_as_flags, pairs
from volery_services.cli.setup import Port

if TYPE_CHECKING:
    from volery_services.cli.agent import NodeOptions

app = typer.Typer()

Cpus = Annotated[float | None, typer.Option(help="The CPUs that a node offers.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="The memory that it offers.")]
Gpus = Annotated[int | None, typer.Option(help="How many GPUs. Default: those that NVML finds.")]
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
    AGENT = "agent"


@app.command()
def serve(
    services: Annotated[list[Service], typer.Argument(metavar="SERVICE...", show_choices=True)],
    name: Annotated[str | None, typer.Option(help="The node's name. Default: the host.")] = None,
    host: Annotated[str | None, typer.Option(help="Its machine. Default: the host name.")] = None,
    cpus: Cpus = None,
    memory: Memory = None,
    gpus: Gpus = None,
    disk: Disk = None,
    bandwidth: Bandwidth = None,
    resource: Resources = None,
    label: Labels = None,
    data: Data = None,
    address: Annotated[str | None, typer.Option(help="Where other nodes reach it.")] = None,
    probe_port: Annotated[int, typer.Option(min=0, max=65535, help="UDP. 0 is any.")] = 0,
    evict_on_exit: Annotated[
        bool, typer.Option("--evict-on-exit", help="Hand back its work when stopped.")
    ] = False,
    server: Annotated[int, typer.Option(help="Which of three bus servers to be.")] = 1,
) -> None:
    """Run services in this process: bus, scheduler, detector, topology, store, agent."""
    from volery_services.cli import serving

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
        evict_on_exit=evict_on_exit,
    )
    serving.until_stopped(serving.serve(find_home(), set(services), node, server))


@app.command()
def up(
    port: Port = None,
    nodes: Annotated[int, typer.Option(min=0, max=100, help="How many nodes to start.")] = 1,
    cpus: Cpus = None,
    memory: Memory = None,
    gpus: Gpus = None,
    disk: Disk = None,
    bandwidth: Bandwidth = None,
    resource: Resources = None,
    label: Labels = None,
    data: Data = None,
) -> None:
    """Run a whole cluster on this machine, in the foreground.

    The sizes are those of each node. By default the nodes share out the machine's.
    """
    from volery_services.cli import local, serving

    each = _node_options(
        resource, label, data, cpus=cpus, memory=memory, gpus=gpus, disk=disk, bandwidth=bandwidth
    )
    serving.until_stopped(local.up(find_home(), port, nodes, each))


def _node_options(
    resource: list[str] | None, label: list[str] | None, data: list[str] | None, **flags: object
) -> "NodeOptions":
    from volery_services.cli.agent import NodeOptions

    counts = pairs("--resource", resource)
    places = (text.partition("=") for text in data or ())
    with named_as_flags(NodeOptions.model_fields):
        return build(
            NodeOptions,
            resource={name: int(n) if n.isdecimal() else n for name, n in counts.items()},
            label=pairs("--label", label),
            data={name: path if has_path else None for name, has_path, path in places},
            **flags,
        )
