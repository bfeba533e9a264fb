"""Schedules the probes to each target host, and summarises the answers. No I/O."""

import zlib
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from volery.messages.topology import PROBE_EVERY_S, ProbeTarget, Sample

PROBES_PER_S = 20
_BURST = 64
_WARM_UP_PROBES = 4
_FILTER = 5
"""The distance is the minimum of this many round trips, since noise only ever adds time."""
_REMEMBERED = 32
_LOST_AFTER_S = 1.0
_SILENT_AFTER_LOSSES = 4
_SILENT_AFTER_S = 6.0


@dataclass(slots=True)
class Probe:
    nonce: int
    path: "NetworkPath"
    sent_at: float
    sent_ns: int = 0
    """The send time on the clock of the kernel's timestamps. The sender fills it in."""
    answered: bool = False


@dataclass(slots=True)
class NetworkPath:
    target: ProbeTarget
    due_at: float
    heard_at: float = 0
    """The time of the last answer, or of the first probe if none was answered yet."""
    probes: deque[Probe] = field(default_factory=deque)
    rtts_us: deque[float] = field(default_factory=lambda: deque(maxlen=_FILTER))

    @property
    def warming_up(self) -> bool:
        return len(self.probes) < _WARM_UP_PROBES and self.target.every_s <= PROBE_EVERY_S

    def losses_in_a_row(self, now: float) -> int:
        losses = 0
        for probe in reversed(self.probes):
            if probe.answered:
                break
            losses += now - probe.sent_at >= _LOST_AFTER_S
        return losses

    def silent(self, now: float) -> bool:
        """Return whether the path is down. Lost probes count too, so our own stall is no proof."""
        long_enough = now - self.heard_at >= _SILENT_AFTER_S
        return long_enough and self.losses_in_a_row(now) >= _SILENT_AFTER_LOSSES

    def is_due(self, now: float) -> bool:
        if self.warming_up or now >= self.due_at:
            return True
        # After a loss, probe a rarely probed path sooner, to detect a break quickly.
        overdue = bool(self.probes) and now - self.probes[-1].sent_at >= PROBE_EVERY_S
        return overdue and 0 < self.losses_in_a_row(now) < _SILENT_AFTER_LOSSES

    def sample(self, now: float) -> Sample:
        settled = [
            p.answered for p in self.probes if p.answered or now - p.sent_at >= _LOST_AFTER_S
        ]
        return Sample(
            host=self.target.host,
            rtt_us=round(min(self.rtts_us), 1) if self.rtts_us else None,
            age_s=round(now - self.heard_at, 1) if self.probes else 0,
            loss=round(settled.count(False) / len(settled), 2) if settled else 0,
            silent=self.silent(now),
        )


class NetworkPaths:
    """Tracks one agent's network paths to its targets, and probes them at a limited rate."""

    def __init__(self, host: str, first_nonce: int) -> None:
        self._host = host
        self._nonce = first_nonce
        self._paths: dict[str, NetworkPath] = {}
        self._awaited: dict[int, Probe] = {}
        self._tokens, self._allowed_at = float(_BURST), 0.0

    @property
    def warming_up(self) -> bool:
        return any(path.warming_up for path in self._paths.values())

    def set_targets(self, targets: Iterable[ProbeTarget], now: float) -> None:
        """Replace the targets, keeping the measurements of the hosts that remain."""
        former, self._paths = self._paths, {}
        for target in targets:
            path = former.pop(target.host, None) or NetworkPath(target, now + self._phase(target))
            if path.target != target:  # For example, its agent came back on another port.
                path.target, path.due_at = target, min(path.due_at, now + self._phase(target))
            self._paths[target.host] = path
        for path in former.values():
            for probe in path.probes:
                self._awaited.pop(probe.nonce, None)

    def due(self, now: float) -> list[Probe]:
        """Return the probes to send now, and record them as sent."""
        self._tokens = min(_BURST, self._tokens + (now - self._allowed_at) * PROBES_PER_S)
        self._allowed_at = now
        waiting = [path for path in self._paths.values() if path.is_due(now)]
        waiting = sorted(waiting, key=lambda path: path.due_at)[: int(self._tokens)]
        self._tokens -= len(waiting)
        # The first probe of a burst is slowed by cold caches, so vary which goes first.
        turn = zlib.crc32(str(self._nonce).encode()) % max(len(waiting), 1)
        return [self._launch(path, now) for path in waiting[turn:] + waiting[:turn]]

    def awaited(self, nonce: int) -> Probe | None:
        return self._awaited.get(nonce)

    def answered(self, probe: Probe, rtt_us: float, now: float) -> None:
        del self._awaited[probe.nonce]
        path = probe.path
        if path.silent(now):  # It may have come back by another route.
            path.rtts_us.clear()
        probe.answered, path.heard_at = True, now
        path.rtts_us.append(rtt_us)

    def outline(self, now: float) -> set[tuple[str, bool]]:
        """Return each measured host and whether it is silent. A change prompts an early report."""
        return {
            (host, silent)
            for host, path in self._paths.items()
            if (silent := path.silent(now)) or (path.rtts_us and not path.warming_up)
        }

    def samples(self, now: float) -> tuple[Sample, ...]:
        return tuple(path.sample(now) for path in self._paths.values())

    def _phase(self, target: ProbeTarget) -> float:
        """Return the delay before probing a landmark, so that not all hosts probe it at once."""
        if target.every_s <= PROBE_EVERY_S:
            return 0
        return zlib.crc32(f"{self._host} {target.host}".encode()) / 2**32 * target.every_s

    def _launch(self, path: NetworkPath, now: float) -> Probe:
        if not path.probes:
            path.heard_at = now
        elif len(path.probes) == _REMEMBERED:
            self._awaited.pop(path.probes.popleft().nonce, None)
        self._nonce += 1
        probe = self._awaited[self._nonce] = Probe(self._nonce, path, now)
        path.probes.append(probe)
        # Subtract a margin, so that a slightly early tick does not skip the probe.
        path.due_at = now + path.target.every_s - 0.1
        return probe
