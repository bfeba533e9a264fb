"""The checks that query the cluster: as a user about all of it, or as a node about itself."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable

from volery.client.asynchronous import AsyncClient, connection_of
from volery.errors import VoleryError
from volery.files.direct import is_about_bucket
from volery.files.link import StoreLink
from volery.messages import subjects, verbs
from volery.messages.files import AskRoute
from volery.messages.overview import AskOverview
from volery.messages.protocol import Checkup
from volery.messages.topology import REACH, Reach
from volery.topology.outline import outline
from volery.transport.bus import Bus
from volery.transport.home import Credential
from volery.transport.retries import RetryPolicy
from volery.units import format_seconds
from volery.wire import M
from volery_services.cli.admin.doctor import results
from volery_services.cli.admin.doctor.results import CheckResult, ok, problem, warning
from volery_services.cli.hosting.serving import CONTROL_PLANE

FAILOVER_S = 5.0
"""How long to retry a silent service. It is long enough for a standby to take over."""
_REPLY_TIMEOUT_S = 2.0


async def check_server(credential: Credential, url: str) -> list[CheckResult]:
    """Check that one of the credential's servers answers, and that its version is current."""
    try:
        async with await Bus.connect(credential.at(url), "doctor") as bus:
            started = time.perf_counter()
            await bus.ping()
            round_trip = format_seconds(time.perf_counter() - started)
            version = bus.server_version
    except VoleryError as error:
        return [on_connect_error(error, url)]
    way = "under TLS" if credential.uses_tls else "on loopback"
    return [
        ok("bus", f"{url} answers in {round_trip}, {way}"),
        results.on_server(version, len(credential.servers)),
    ]


def on_connect_error(error: VoleryError, url: str) -> CheckResult:
    """Report a failure to connect. Errors of TLS and of old servers include their own fix."""
    if error.code != "unavailable":
        return problem("bus", error.message)
    fix = "start `volery serve bus` there, and let its TCP port through the firewalls"
    return problem("bus", f"nothing answers at {url}", fix)


async def check_as_user(client: AsyncClient) -> list[CheckResult]:
    async def clock_and_nodes() -> list[CheckResult]:
        clock = results.on_clock(time.time(), (await client.whoami()).now, time.time())
        return [clock, *results.on_nodes(await client.nodes())]

    return await _gather(
        dashboard=_leaders(client),
        scheduler=clock_and_nodes(),
        topology=_network(client),
        store=_object_store(client),
    )


async def check_as_node(bus: Bus, node: str) -> list[CheckResult]:
    """Check the node's clock and, if its agent is running, its probes and memory limits."""
    return await _gather(scheduler=_checkup(bus, node), topology=_reach(bus, node))


async def _gather(**by_service: Awaitable[list[CheckResult]]) -> list[CheckResult]:
    """Run each service's check at once, and report a service's error as a result."""

    async def run(service: str, check: Awaitable[list[CheckResult]]) -> list[CheckResult]:
        try:
            return await check
        except VoleryError as error:
            if error.code == "unavailable":
                return [_absent(service)]
            return [problem("services", f"the {service} refuses: {error.message}")]

    found = await asyncio.gather(*(run(*each) for each in by_service.items()))
    return [result for group in found for result in group]


async def _checkup(bus: Bus, node: str) -> list[CheckResult]:
    asked_at, answer = time.time(), await _ask(bus, node, Checkup.kind, Checkup)
    found = [results.on_clock(asked_at, answer.now, time.time())]
    if answer.limited_by not in (None, "watched"):
        found.append(ok("limits", f"the running agent limits jobs by {answer.limited_by}"))
    return found


async def _leaders(client: AsyncClient) -> list[CheckResult]:
    overview = await connection_of(client).ask(verbs.OVERVIEW, AskOverview(span_s=0))
    if absent := [service for service, leader in overview.leaders.items() if not leader]:
        return [_absent(service) for service in absent]
    if not overview.leaders.keys() >= set(CONTROL_PLANE):
        return [warning("services", "the dashboard has only just started", "ask again")]
    return [ok("services", f"these have a leader: {', '.join(overview.leaders)}")]


async def _network(client: AsyncClient) -> list[CheckResult]:
    found = outline(await client.topology())
    blocked = [host.name for host in found.hosts if host.udp_blocked]
    return [results.on_probes(found.pairs["measured"], blocked, found.unreachable)]


async def _object_store(client: AsyncClient) -> list[CheckResult]:
    """Check the object store, if the cluster has one."""
    link = await StoreLink.over(connection_of(client))
    try:
        route = await dataclasses.replace(link, retry_for_s=0).ask(verbs.ROUTE, AskRoute())
    except VoleryError as error:
        if not is_about_bucket(error):
            return []  # Another check reports a store service that is away.
        return [problem("files", error.message, "check `file_store` and the store's credentials")]
    if not route.probe:
        return []
    if await link.bucket.probe(route.probe):
        return [ok("files", "this machine reaches the object store directly")]
    fix = "unless it is down, this machine's files take the slower way through the bus"
    return [warning("files", link.bucket.trouble, fix)]


async def _reach(bus: Bus, node: str) -> list[CheckResult]:
    try:
        reach = await _ask(bus, node, REACH, Reach)
    except VoleryError as error:
        if error.code == "not_found":
            return []
        raise
    broken = [(node, host) for host in reach.unreachable]
    return [results.on_probes(reach.measured, [node] if reach.udp_blocked else [], broken)]


async def _ask(bus: Bus, node: str, kind: str, reply: type[M]) -> M:
    retries = RetryPolicy(bus, FAILOVER_S)
    while True:
        try:
            return await bus.request(subjects.from_node(node, kind), b"", reply, _REPLY_TIMEOUT_S)
        except VoleryError as error:
            await retries.pause_after(error)


def _absent(service: str) -> CheckResult:
    text, fix = f"no {service} service answers", f"run `volery serve {service}` on the head"
    if service == "dashboard":
        return warning("services", f"{text}, so the detector and the store went unchecked", fix)
    return problem("services", text, fix)
