"""Volery: a cluster job scheduler that measures its network and survives its faults."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from volery import group, task
    from volery.blocking import Client
    from volery.client import AsyncClient
    from volery.errors import VoleryError
    from volery.functions.executor import Executor
    from volery.spec import JobSpec
    from volery.status import (
        AttemptStatus,
        Endpoint,
        Explanation,
        JobState,
        JobStatus,
        LogChunk,
        NodeState,
        NodeStatus,
    )
    from volery.topology.snapshot import Distance, Topology

__all__ = [
    "AsyncClient",
    "AttemptStatus",
    "Client",
    "Distance",
    "Endpoint",
    "Executor",
    "Explanation",
    "JobSpec",
    "JobState",
    "JobStatus",
    "LogChunk",
    "NodeState",
    "NodeStatus",
    "Topology",
    "VoleryError",
    "group",
    "task",
]

# Names load on first use, so that a command or a task pays only for what it needs.
_SUBMODULES = ("group", "task")
_MODULES = {
    "AsyncClient": "client",
    "Client": "blocking",
    "Distance": "topology.snapshot",
    "Executor": "functions.executor",
    "JobSpec": "spec",
    "Topology": "topology.snapshot",
    "VoleryError": "errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'volery' has no attribute {name!r}")
        if name in _SUBMODULES:
            return importlib.import_module(f"volery.{name}")
        return getattr(importlib.import_module(f"volery.{_MODULES.get(name, 'status')}"), name)
