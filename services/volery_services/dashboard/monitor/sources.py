"""Collects observations from the bus. Each source has its own loop, so none delays another."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.overview import Use
from volery.messages.statistics import TOPIC, Statistics, StatisticsReply
from volery.runtime import clock, leadership, levels, service_health
from volery.runtime.election import TAKEOVER_S, LeaderRecord
from volery.runtime.requests import listening
from volery.runtime.streams import Stream
from volery.topology.fetch import follow_measurements
from volery.topology.measurements import Measurements
from volery.transport.bus import Bus
from volery.wire import decode
from volery_services.dashboard.monitor.observation import ROLES, STORES, Network, Observation

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

EVERY_S = 1.0

_STATISTICS_S = 3.0
_FRESH_S = 5.0
_NETWORK_FRESH_S = 60.0
"""This is three measuring periods of the largest cluster."""
_SILENCE_LINGERS_S = 90.0
"""A silent node is remembered this long, as the topology keeps a dead host for a minute."""


class _ExpiringMap(Generic[K, V]):
    """A map whose entries expire unless they are put again within `life_s` seconds."""

    def __init__(self, life_s: float) -> None:
        self._life_s = life_s
        self._heard: dict[K, tuple[V, float]] = {}

    def put(self, key: K, value: V) -> None:
        self._heard[key] = (value, clock.now() + self._life_s)

    def all(self) -> dict[K, V]:
        now = clock.now()
        self._heard = {key: heard for key, heard in self._heard.items() if now < heard[1]}
        return {key: value for key, (value, _) in self._heard.items()}


@dataclass
class _RoleWatch:
    """Tracks one role's leader record. A leader counts as alive while it renews the record."""

    stream: Stream
    watched_since: float
    revision: int | None = None
    renewed_at: float = -math.inf
    leader: str | None = None
    last_holder: str | None = None
    changes: int = 0

    def update(self, revision: int, record: LeaderRecord, now: float) -> None:
        if self.revision is not None and revision != self.revision:
            self.renewed_at = now
        self.revision, self.leader = revision, leadership.leader_in(record)
        if record.holder:
            self.changes += self.last_holder not in (None, record.holder)
            self.last_holder = record.holder


class Sources:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._stats: _ExpiringMap[None, Statistics] = _ExpiringMap(_FRESH_S)
        self._answered_at = -math.inf
        self._network: _ExpiringMap[None, Network] = _ExpiringMap(_NETWORK_FRESH_S)
        self._silent: _ExpiringMap[str, None] = _ExpiringMap(_SILENCE_LINGERS_S)
        self._levels: _ExpiringMap[tuple[str, str], Use] = _ExpiringMap(_FRESH_S)
        self._leaders: _ExpiringMap[str, str | None] = _ExpiringMap(TAKEOVER_S)
        now = clock.now()
        self._watches = {role: _RoleWatch(leadership.register_of(bus, role), now) for role in ROLES}

    async def run(self) -> None:
        async with (
            listening(self._bus, levels.LEVELS, levels.FillLevel, self._on_level),
            asyncio.TaskGroup() as group,
        ):
            group.create_task(follow_measurements(self._bus, self._on_measurements))
            group.create_task(self._repeat(self._poll_statistics))
            for role in ROLES:
                group.create_task(self._repeat(partial(self._poll_leader, role)))

    def read(self) -> Observation:
        leaders = self._leaders.all()
        by_fullness = sorted(self._levels.all().items(), key=lambda it: it[1].used / it[1].total)
        return Observation(
            stats=self._stats.all().get(None),
            scheduler_answers=clock.now() - self._answered_at < _FRESH_S,
            network=self._network.all().get(None) if leaders.get("topology") else None,
            leaders={role: leaders[role] for role in ROLES if role in leaders},
            leader_changes={role: watch.changes for role, watch in self._watches.items()},
            stores={store: use for (store, _), use in by_fullness},
            lately_silent=frozenset(self._silent.all()),
        )

    async def _repeat(self, poll: Callable[[], Awaitable[None]]) -> None:
        while True:
            service_health.mark_alive("polling")
            with contextlib.suppress(VoleryError):  # A failed poll leaves the old value to expire.
                await poll()
            await asyncio.sleep(EVERY_S)

    async def _poll_statistics(self) -> None:
        subject, taken = subjects.internal(TOPIC), None
        while taken is None:
            taken = (await self._bus.request(subject, b"", StatisticsReply, _STATISTICS_S)).census
            self._answered_at = clock.now()
            service_health.note_attempt()
        self._stats.put(None, taken)
        for node in taken.silent.first:
            self._silent.put(node, None)

    async def _poll_leader(self, role: str) -> None:
        watch = self._watches[role]
        with contextlib.suppress(VoleryError):  # Without JetStream, no leader renews.
            if last := await watch.stream.last(leadership.subject_of(role)):
                watch.update(last.sequence, decode(LeaderRecord, last.data), clock.now())
        now = clock.now()
        if not self._bus.is_connected:
            watch.watched_since = now
        elif now - watch.renewed_at < TAKEOVER_S:
            self._leaders.put(role, watch.leader)
        elif now - watch.watched_since > TAKEOVER_S:
            self._leaders.put(role, None)

    async def _on_level(self, _subject: str, level: levels.FillLevel) -> None:
        if level.store in STORES and level.use.total > 0:
            self._levels.put((level.store, level.source), level.use)

    async def _on_measurements(self, measured: Measurements) -> None:
        self._network.put(None, await asyncio.to_thread(Network.of, measured))
