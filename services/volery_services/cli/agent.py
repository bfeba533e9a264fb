"""From the flags of `volery serve agent` to a running agent."""

import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog
from pydantic import Field

from volery import subjects
from volery.bus import Bus
from volery.protocol import Profile
from volery.spec import Cpus, Labels, Name
from volery.units import Bytes
from volery.wire import Request, build
from volery_services.cli.settings import Settings


class NodeOptions(Request):
    name: Name | None = None
    host: Name | None = None
    cpus: Cpus | None = None
    memory: Bytes | None = None
    label: Labels = Field(default_factory=dict)
    address: Name | None = None
    probe_port: int = 0
    evict_on_exit: bool = False


def agent_runner(
    home: Path, settings: Settings, node: NodeOptions
) -> Callable[[Bus], Awaitable[None]]:
    from volery_services.agent import capacity, service
    from volery_services.agent.settings import AgentSettings

    host = node.host or socket.gethostname()
    name = node.name or host

    async def run(bus: Bus) -> None:
        structlog.contextvars.bind_contextvars(node=name)
        profile = build(
            Profile,
            host=host,
            address=node.address or await bus.local_address(),
            millicpus=round(1000 * (node.cpus or capacity.cpus())),
            memory_bytes=capacity.memory_bytes() if node.memory is None else node.memory,
            labels=capacity.labels() | node.label,
        )
        agent = AgentSettings(
            name=name,
            folder=home / "nodes" / subjects.token(name),
            profile=profile,
            probe_port=node.probe_port,
            evict_on_exit=node.evict_on_exit,
            output_cap=settings.output_limit,
            abandon_after_s=settings.abandon_after.total_seconds(),
            health_command=settings.node_health_command,
            health_interval_s=settings.node_health_interval.total_seconds(),
            min_free_disk=settings.min_free_disk,
            overload_at=settings.overload_at,
        )
        await service.run(bus, agent)

    return run
