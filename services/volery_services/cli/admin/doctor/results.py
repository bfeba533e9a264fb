"""Pure rules that turn each measurement into a verdict and a fix."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

from volery.messages.profile import IMAGES_ARE_OFF
from volery.messages.status import NodeStatus
from volery.text import short_list
from volery.transport.bus import OLDEST_SAFE_SERVER, Version, format_version
from volery.units import format_seconds
from volery.wire import Message
from volery_services.bus.versions import OLDEST_CURRENT, OLDEST_SUPPORTED

_CLOCK_TOLERANCE_S = 1.0
_RENEW_WITHIN = timedelta(days=30)
_CAUSES_SHOWN = 3
_PROBE_FIX = (
    "start each agent with the same --probe-port, let that UDP port through the firewalls, "
    "and give --address if others reach a host by another address than the bus does"
)


class CheckResult(Message):
    check: str
    verdict: Literal["ok", "warning", "problem"]
    text: str
    fix: str | None = None


def ok(check: str, text: str) -> CheckResult:
    return CheckResult(check=check, verdict="ok", text=text)


def warning(check: str, text: str, fix: str | None = None) -> CheckResult:
    return CheckResult(check=check, verdict="warning", text=text, fix=fix)


def problem(check: str, text: str, fix: str | None = None) -> CheckResult:
    return CheckResult(check=check, verdict="problem", text=text, fix=fix)


def on_clock(asked_at: float, theirs: float, answered_at: float) -> CheckResult:
    """Judge the scheduler's time `theirs`. Only an offset beyond the round trip counts as skew."""
    ahead_s, behind_s = asked_at - theirs, theirs - answered_at
    if (off_s := max(ahead_s, behind_s)) < _CLOCK_TOLERANCE_S:
        bound = format_seconds(-min(ahead_s, behind_s))
        return ok("clock", f"this machine's clock is within {bound} of the scheduler's")
    side = "ahead of" if ahead_s > 0 else "behind"
    text = f"this machine's clock is {format_seconds(off_s)} {side} the scheduler's"
    fix = "run `timedatectl set-ntp true` on both hosts"
    if behind_s > 0:
        fix += "; the scheduler's time never goes back, so it stays ahead if its host once was"
    return warning("clock", text, fix)


def on_server(version: Version, servers: int) -> CheckResult:
    name = f"nats-server {format_version(version)}"
    fix = "run `volery install-server` on its machine, and restart the bus"
    if version >= OLDEST_CURRENT:
        return ok("server", name)
    if version >= OLDEST_SAFE_SERVER:
        return warning("server", f"{name} lacks later security fixes", fix)
    if version < OLDEST_SUPPORTED:
        return problem("server", f"{name} is too old for Volery", fix)
    text = f"{name} can lose data, so it may serve only one person on loopback"
    return (problem if servers > 1 else warning)("server", text, fix)


def on_certificate(left: timedelta) -> CheckResult:
    text = f"the bus's certificate expires in {left.days} days"
    if left > _RENEW_WITHIN:
        return ok("certificate", text)
    return warning("certificate", text, "replace the files that --cert and --key name")


def on_nodes(nodes: Sequence[NodeStatus]) -> list[CheckResult]:
    if not nodes:
        return [warning("nodes", "no node has joined", "run `volery serve agent`")]
    found = [ok("nodes", f"{len(nodes)} joined")]
    if silent := [node.name for node in nodes if node.state in ("unreachable", "failed")]:
        text = f"{len(silent)} of {len(nodes)} are silent: {short_list(silent)}"
        found = [warning("nodes", text, "run `volery doctor` on them")]
    if watched := [node.name for node in nodes if node.limited_by == "watched"]:
        text = f"{len(watched)} of {len(nodes)} have no cgroups: {short_list(watched)}"
        found.append(warning("nodes", text, "run `volery doctor` on them"))
    for cause in sorted({node.image_problem for node in nodes} - {"", IMAGES_ARE_OFF})[
        :_CAUSES_SHOWN
    ]:
        names = [node.name for node in nodes if node.image_problem == cause]
        text = f"on {short_list(names)}, some or all jobs cannot run in images, as {cause}"
        found.append(warning("nodes", text, "run `volery doctor` on them"))
    return found


def on_probes(
    measured: int, blocked: Sequence[str], broken: Sequence[tuple[str, str]]
) -> CheckResult:
    """Judge the UDP probes. A failure is a warning, since jobs still run, only less well placed."""
    if blocked:
        return warning("probes", f"no probe gets through to {short_list(blocked)}", _PROBE_FIX)
    if broken:
        pairs = short_list([" and ".join(pair) for pair in broken])
        return warning("probes", f"no probe gets through between {pairs}", _PROBE_FIX)
    if not measured:
        return ok("probes", "no path has been measured, which takes two hosts")
    return ok("probes", f"no path is broken, and {measured} measured")
