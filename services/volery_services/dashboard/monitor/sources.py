"""Gathers readings. Each source has its own loop, so that a silent one holds up no other."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from volery.errors import VoleryError
from volery.messages import statistics, subjects
from volery.messages.overview import Use
from volery.runtime import clock, leadership, levels, vitals
from volery.runtime.election import TAKEOVER_S, LeaderRecord
from volery.runtime.requests import listening
from volery.runtime.streams import Stream
from volery.topology.fetch import follow_measurements
from volery.topology.measurements import Measurements
from volery.transport.bus import Bus
from volery.wire import decode
from volery_services.dashboard.monitor.reading import ROLES, STORES, Network, Reading

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

EVERY_S = 1.0

_CENSUS_S = 3.0
_FRESH_S = 5.0
_NETWORK_FRESH_S = 60.0
"""Three of the periods at which the largest cluster is measured."""
_SILENCE_LINGERS_S = 90.0
"""The topology keeps a dead host for a minute, even if an admin has removed its node."""


class _Recent(Generic[K, V]):
    """Values that are forgotten unless they are heard again."""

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
class _Seat:
    """A role's leader shows itself by renewing its claim."""

    register: Stream
    watched_since: float
    revision: int | None = None
    renewed_at: float = -math.inf
    leader: str | None = None
    last_holder: str | None = None
    changes: int = 0

    def saw(self, revision: int, claim: LeaderRecord, now: float) -> None:
        if self.revision is not None and revision != self.revision:
            self.renewed_at = now
        self.revision, self.leader = revision, leadership.leader_in(claim)
        if claim.holder:
            self.changes += self.last_holder not in (None, claim.holder)
            self.last_holder = claim.holder


class Sources:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._census: _Recent[None, statistics.Statistics] = _Recent(_FRESH_S)
        self._answered_at = -math.inf
        self._network: _Recent[None, Network] = _Recent(_NETWORK_FRESH_S)
        self._silent: _Recent[str, None] = _Recent(_SILENCE_LINGERS_S)
        self._levels: _Recent[tuple[str, str], Use] = _Recent(_FRESH_S)
        self._leaders: _Recent[str, str | None] = _Recent(TAKEOVER_S)
        self._seats = {
            role: _Seat(leadership.register_of(bus, role), clock.now()) for role in ROLES
        }

    async def run(self) -> None:
        async with (
            listening(self._bus, levels.LEVELS, levels.Level, self._on_level),
            asyncio.TaskGroup() as group,
        ):
            group.create_task(follow_measurements(self._bus, self._on_measurements))
            group.create_task(self._repeat(self._take_census))
            for role in ROLES:
                group.create_task(self._repeat(partial(self._watch, role)))

    def read(self) -> Reading:
        leaders = self._leaders.all()
        by_fullness = sorted(self._levels.all().items(), key=lambda it: it[1].used / it[1].total)
        return Reading(
            census=self._census.all().get(None),
            is_counting=clock.now() - self._answered_at < _FRESH_S,
            network=self._network.all().get(None) if leaders.get("topology") else None,
            leaders={role: leaders[role] for role in ROLES if role in leaders},
            leader_changes={role: seat.changes for role, seat in self._seats.items()},
            stores={store: use for (store, _), use in by_fullness},
            lately_silent=frozenset(self._silent.all()),
        )

    async def _repeat(self, poll: Callable[[], Awaitable[None]]) -> None:
        while True:
            vitals.beat("polling")
            with contextlib.suppress(VoleryError):  # What is not heard goes stale by itself.
                await poll()
            await asyncio.sleep(EVERY_S)

    async def _take_census(self) -> None:
        subject, taken = subjects.internal(statistics.TOPIC), None
        while taken is None:
            taken = (
                await self._bus.request(subject, b"", statistics.StatisticsReply, _CENSUS_S)
            ).census
            self._answered_at = clock.now()
            vitals.note_attempt()
        self._census.put(None, taken)
        for node in taken.silent.first:
            self._silent.put(node, None)

    async def _watch(self, role: str) -> None:
        seat = self._seats[role]
        with contextlib.suppress(VoleryError):  # Without JetStream, no claim is renewed.
            if last := await seat.register.last(leadership.subject_of(role)):
                seat.saw(last.sequence, decode(LeaderRecord, last.data), clock.now())
        now = clock.now()
        if not self._bus.is_connected:
            seat.watched_since = now
        elif now - seat.renewed_at < TAKEOVER_S:
            self._leaders.put(role, seat.leader)
        elif now - seat.watched_since > TAKEOVER_S:
            self._leaders.put(role, None)

    async def _on_level(self, _subject: str, level: levels.Level) -> None:
        if level.store in STORES and level.use.total > 0:
            self._levels.put((level.store, level.source), level.use)

    async def _on_measurements(self, measured: Measurements) -> None:
        self._network.put(None, await asyncio.to_thread(Network.of, measured))
