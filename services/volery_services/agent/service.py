"""The agent's shell: one loop that feeds the core and carries out its effects."""

import asyncio
import contextlib
import fcntl
import resource
import secrets
import typing
from collections.abc import Iterator
from pathlib import Path

import structlog
from nats.aio.msg import Msg

from volery.errors import VoleryError
from volery.messages import subjects
from volery.messages.protocol import Heartbeat, Join, StatusReport, ToAgent
from volery.runtime import clock, vitals
from volery.runtime.processes import become_opaque, become_subreaper
from volery.transport.bus import Bus
from volery.wire import decode
from volery_services.agent.core.agent import Agent
from volery_services.agent.core.effects import GiveUp, TryAnotherServer
from volery_services.agent.files.cache import Cache
from volery_services.agent.files.stager import Porter
from volery_services.agent.isolation.tenancy import Premises
from volery_services.agent.node import probe
from volery_services.agent.pool.keeper_pool import Pool
from volery_services.agent.runner.context import Site
from volery_services.agent.runner.health import Checks
from volery_services.agent.runner.lookups import Admissions
from volery_services.agent.runner.ranks import Ranks
from volery_services.agent.settings import AgentSettings

log = structlog.get_logger()

_KINDS: dict[str, type[ToAgent]] = {model.kind: model for model in typing.get_args(ToAgent)}
_DETACH_S = 1.0
_EVICT_S = 25.0
_DRAIN_POLL_S = 0.1


async def run(bus: Bus, settings: AgentSettings) -> None:
    """Run until cancelled. Then hand the ranks back, or leave them for the next agent."""
    become_subreaper()
    if settings.terms.has_walls:
        become_opaque()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _identity(settings.name, settings.folder) as identity:
        run, is_tenant = secrets.token_hex(8), settings.terms.apply_to
        core = Agent(identity, run, settings.profile, settings.devices, is_tenant)
        shell = _Shell(bus, settings, core)
        serving = asyncio.create_task(shell.serve())
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            await shell.drain(serving)
            await shell.leave()
            raise
        finally:
            serving.cancel()
            await asyncio.wait([serving])


@contextlib.contextmanager
def _identity(name: str, folder: Path) -> Iterator[str]:
    """Lock the node's folder, and give the token that says which agent this is."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "identity").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another agent on this machine is already node {name}; choose a --name"
            raise VoleryError("conflict", message) from None
        file.seek(0)
        if not (identity := file.read().strip()):
            file.write(identity := secrets.token_hex(8))
            file.flush()
        yield identity


class _Shell:
    def __init__(self, bus: Bus, settings: AgentSettings, core: Agent) -> None:
        self._bus = bus
        self._settings = settings
        self._core = core
        self._wake = asyncio.Event()
        premises = Premises(settings.folder, settings.terms)
        pool = Pool(settings.folder / "keepers", premises, settings.cgroups)
        cache = Cache(settings.folder / "cache", settings.cache_bytes, premises.caches)
        porter = Porter(bus, settings.name, cache, pool)
        admissions = Admissions(settings.terms)
        self._site = Site(bus, core, settings, pool, porter, premises, admissions, self._wake.set)
        self._ranks = Ranks(self._site)

    async def serve(self) -> None:
        site, settings, profile = self._site, self._settings, self._settings.profile
        probing = probe.run(
            self._bus,
            node=settings.name,
            host=profile.host,
            address=profile.address,
            port=settings.probe_port,
            labels=profile.labels,
        )
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(site.premises.close)
            stack.push_async_callback(site.pool.close)
            stack.push_async_callback(site.porter.close)
            await stack.enter_async_context(site.group)
            stack.enter_context(vitals.ready_unless(self._hindrance))
            await stack.enter_async_context(self._bus.subscribed(self._inbound, self._receive))
            self._ranks.adopt_all()
            for work in (site.backstop.run(), probing, self._check_up()):
                site.group.create_task(work)
            await self._loop()

    async def drain(self, serving: asyncio.Task[None]) -> None:
        if not (seconds := self._settings.drain_on_exit_s):
            return
        log.info("draining", seconds=seconds)
        self._core.drain(began_at := clock.now())
        self._wake.set()
        while not (self._core.is_idle or serving.done()) and clock.now() - began_at < seconds:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)

    async def leave(self) -> None:
        evict = self._settings.evict_on_exit
        self._core.leave(evict, clock.now())
        self._wake.set()
        began_at = clock.now()
        while not self._core.has_left and clock.now() - began_at < _EVICT_S:
            is_worth_waiting = evict and (
                self._ranks.are_running or self._core.session.is_live(clock.now())
            )
            if clock.now() - began_at > _DETACH_S and not is_worth_waiting:
                break
            await asyncio.sleep(0.01)
        if evict:
            self._ranks.kill_all()

    @property
    def _inbound(self) -> str:
        return subjects.to_agent(self._settings.name, "*")

    def _hindrance(self) -> str | None:
        if self._core.session.is_live(clock.now()):
            return None
        return "its lease has lapsed" if self._core.session.epoch else "it has not joined yet"

    async def _receive(self, message: Msg) -> None:
        if model := _KINDS.get(subjects.kind_of(message.subject)):
            epoch = self._core.session.epoch
            try:
                self._core.receive(decode(model, message.data), clock.now())
            except VoleryError as error:
                log.warning("dropped a malformed message", cause=error.message)
            if self._core.session.epoch != epoch:
                log.info("rejoined" if epoch else "joined", epoch=self._core.session.epoch)
            self._wake.set()

    async def _loop(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            vitals.beat("agent")
            self._wake.clear()
            for effect in self._core.flush(clock.now()):
                match effect:
                    case Join() | Heartbeat() | StatusReport():
                        subject = subjects.from_node(self._settings.name, effect.kind)
                        await self._bus.publish(subject, effect)
                    case TryAnotherServer():
                        self._bus.try_another_server()
                    case GiveUp():
                        raise VoleryError("conflict", f"{effect.reason}; choose another --name")
                    case _:
                        self._ranks.perform(effect)
            alarm = loop.call_later(
                max(self._core.next_deadline - clock.now(), 0.001), self._wake.set
            )
            await self._wake.wait()
            alarm.cancel()

    async def _check_up(self) -> None:
        site, interval_s = self._site, self._settings.health_interval_s
        checks, was_refused = Checks(site.pool, self._settings), False
        while True:
            if (refusal := self._bus.refusal) and not was_refused:
                log.error("the bus refuses this node", cause=refusal.message)
            was_refused = refusal is not None
            site.pool.tend()
            problem = await checks.node_problem(site.premises.folder)
            problem = await site.pool.cleaner.problem() or problem
            if (trouble := site.trouble) and clock.now() - trouble[1] < interval_s:
                problem = problem or trouble[0]
            self._core.on_checkup(problem, checks.is_overloaded(), clock.now())
            self._core.on_cached(site.porter.cached, clock.now())
            self._wake.set()
            await asyncio.sleep(interval_s)
