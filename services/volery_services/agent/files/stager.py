"""What the files of all ranks on a node share, and what a prepared rank starts with."""

import asyncio
import dataclasses
from pathlib import Path
from typing import NamedTuple

from volery.errors import VoleryError
from volery.files.link import StoreLink
from volery.messages.files import BlobKind
from volery.messages.protocol import CACHED_DIGESTS, Assignment
from volery.parameters import TaskValues
from volery.transport.bus import Bus
from volery_services.agent.files import scripts
from volery_services.agent.files.cache import Cache
from volery_services.agent.files.disk import Disk
from volery_services.agent.files.images import Image, Images
from volery_services.agent.files.inputs import FailedInstalls, LineReader
from volery_services.agent.pool.keeper_pool import KeeperPool
from volery_services.agent.settings import AgentSettings

STORE_TIMEOUT_S = 86_400.0
"""A rank outwaits any outage that the cluster itself survives. A cancel ends the wait sooner."""
_RECONNECT_S = 0.5


class Staged(NamedTuple):
    env: dict[str, str]
    path: list[str]
    """The folders to put first on the rank's PATH."""
    values: TaskValues
    """The task's line and parameters, which may have come from the store."""
    script: scripts.Script | None
    has_restored_changes: bool
    """Whether its checkpoint held files from an earlier attempt's scratch folder."""
    image: Image | None = None
    parents_cache: Path | None = None
    """The cache folder into which the links to its parents' results may lead."""


class Stager:
    """Holds what all ranks' files share: the cache, the disk, and a connection to the store."""

    def __init__(
        self, bus: Bus, settings: AgentSettings, cache: Cache, pool: KeeperPool, identity: str
    ) -> None:
        self.identity = identity
        self.cache = cache
        self.pool = pool
        self.disk = Disk(cache, settings.min_free_disk)
        self.images = Images(settings, pool, identity)
        self.lines = LineReader()
        self.failed_installs: FailedInstalls = {}
        self._bus = bus
        self._node = settings.name
        self._node_link: StoreLink | None = None
        self._connecting = asyncio.Lock()

    @property
    def cached(self) -> tuple[str, ...]:
        """The digests of the most recently used sent files and images' aliases in the cache."""
        names: list[str] = []
        for key in self.cache.latest_first():
            kind, *_, name = key.split("/")
            names += [name] if kind == BlobKind.SENT else self.cache.aliases_of(key)
        return tuple(sorted(set(names[:CACHED_DIGESTS])))

    async def link(self, task: Assignment, timeout_s: float = STORE_TIMEOUT_S) -> StoreLink:
        """Return a store client on a second connection, so heartbeats never wait for chunks."""
        async with self._connecting:
            while not self._node_link:
                try:
                    bus = await Bus.connect(self._bus.credential, "files")
                except VoleryError:
                    await asyncio.sleep(_RECONNECT_S)
                else:
                    self._node_link = StoreLink.of_node(bus, STORE_TIMEOUT_S, self._node)
        link = self._node_link.for_rank(task.token, task.rank)
        return dataclasses.replace(link, retry_for_s=timeout_s)

    async def close(self) -> None:
        if self._node_link:
            await self._node_link.bus.close()
