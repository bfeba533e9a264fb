"""Measures round trips to other hosts over UDP, answers their probes, and reports the results."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Mapping

import nats.errors

from volery.errors import VoleryError
from volery.limits import HOST_CHARACTERS
from volery.messages import subjects
from volery.messages.topology import PROBE_PLAN, REPORT, REPORT_EVERY_S, ProbePlan, RttReport
from volery.runtime import clock
from volery.runtime.requests import listening
from volery.transport.bus import Bus
from volery.wire import build
from volery_services.agent.node.probe_packets import Packet, is_genuine, peek
from volery_services.agent.node.probe_paths import NetworkPaths
from volery_services.agent.node.probe_socket import Datagram, ProbeSocket

_TICK_S = 1.0
_WARM_UP_TICK_S = 0.1
_UNPLANNED_TICK_S = 0.5
_EAGER_S = 5.0
_LEAST_RTT_US = 1.0


async def run(
    bus: Bus, udp: ProbeSocket, *, node: str, host: str, labels: Mapping[str, str]
) -> None:
    """Probe and report until cancelled."""
    place = {key: labels.get(key, "")[:HOST_CHARACTERS] or None for key in ("zone", "rack")}
    identity = build(RttReport, host=host, address=udp.address, port=udp.port, **place)
    prober = _Prober(bus, udp, node, identity)
    with udp.receiving(prober.on_datagram):
        async with listening(bus, subjects.to_agent(node, PROBE_PLAN), ProbePlan, prober.follow):
            await prober.probe_and_report()


class _Prober:
    def __init__(self, bus: Bus, udp: ProbeSocket, node: str, identity: RttReport) -> None:
        self._bus = bus
        self._udp = udp
        self._subject = subjects.from_node(node, REPORT)
        self._identity = identity
        self._paths = NetworkPaths(identity.host, secrets.randbits(62))
        self._plan: ProbePlan | None = None
        self._eager_until = clock.now() + _EAGER_S
        self._wake = asyncio.Event()
        self._bus_rtts_us = deque[float](maxlen=8)

    async def follow(self, _: str, plan: ProbePlan) -> None:
        self._plan = plan
        self._paths.set_targets(plan.targets, clock.now())
        self._wake.set()

    async def probe_and_report(self) -> None:
        loop = asyncio.get_running_loop()
        report_at, reported = 0.0, set[tuple[str, bool]]()
        while True:
            self._wake.clear()
            self._send_probes()
            outline, is_warming_up = self._paths.outline(now := clock.now()), self._paths.warming_up
            if now >= report_at or (outline != reported and not is_warming_up):
                await self._report()
                report_at, reported = now + self._report_every_s - _WARM_UP_TICK_S, outline
            tick_s = _TICK_S if self._plan else _UNPLANNED_TICK_S
            timer = loop.call_later(_WARM_UP_TICK_S if is_warming_up else tick_s, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()

    def on_datagram(self, datagram: Datagram) -> None:
        if self._plan and (packet := peek(datagram.data)):
            handle = self._take_answer if packet.is_answer else self._answer
            handle(packet, datagram, self._plan.key)

    @property
    def _report_every_s(self) -> float:
        if self._plan:
            return self._plan.report_every_s
        # The topology service may be just starting. Later, assume overload and slow down.
        return _UNPLANNED_TICK_S if clock.now() < self._eager_until else REPORT_EVERY_S

    def _send_probes(self) -> None:
        if self._plan is None:
            return
        for probe in self._paths.due(clock.now()):
            target = probe.path.target
            data = Packet(False, probe.nonce).signed(self._plan.key, target.host)
            to = target.address, target.port
            probe.sent_ns = time.time_ns()
            self._udp.send(data, to)

    def _answer(self, probe: Packet, datagram: Datagram, key: bytes) -> None:
        if is_genuine(datagram.data, key, host := self._identity.host):
            held_ns = max(0, time.time_ns() - datagram.arrived_ns)
            self._udp.send(Packet(True, probe.nonce, held_ns).signed(key, host), datagram.sender)

    def _take_answer(self, answer: Packet, datagram: Datagram, key: bytes) -> None:
        probe = self._paths.awaited(answer.nonce)
        if probe and is_genuine(datagram.data, key, probe.path.target.host):
            rtt_us = (datagram.arrived_ns - probe.sent_ns - answer.held_ns) / 1000
            if rtt_us > 0:  # Kernel timestamps are on the wall clock, which can step.
                self._paths.answered(probe, max(rtt_us, _LEAST_RTT_US), clock.now())

    async def _report(self) -> None:
        await self._time_the_bus()
        view = {
            "bus_rtt_us": min(self._bus_rtts_us, default=None),
            "plan": self._plan.digest if self._plan else "",
            "every_s": max(self._report_every_s, REPORT_EVERY_S),
            "samples": self._paths.samples(clock.now()),
        }
        await self._bus.publish(self._subject, self._identity.model_copy(update=view))

    async def _time_the_bus(self) -> None:
        with contextlib.suppress(VoleryError, nats.errors.Error, OSError):
            started = time.perf_counter()
            await self._bus.ping(timeout_s=1)
            self._bus_rtts_us.append(round((time.perf_counter() - started) * 1e6, 1))
