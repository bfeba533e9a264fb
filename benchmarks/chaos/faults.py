"""Draws faults from a seed, and inflicts them on the rig."""

import contextlib
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from benchmarks.chaos.history import Action, Fault, Part
from benchmarks.chaos.rig import CLIENT, NODES, SERVERS, SERVICES, Rig, freeze_node
from tests.support import processes

_WEIGHTS = {
    (Action.KILL, Part.SERVER): 4,
    (Action.FREEZE, Part.SERVER): 4,
    (Action.CUT, Part.SERVER): 4,
    (Action.KILL, Part.SERVICE): 11,
    (Action.FREEZE, Part.SERVICE): 11,
    (Action.CUT, Part.SERVICE): 8,
    (Action.CUT, Part.CLIENT): 2,
    (Action.KILL, Part.AGENT): 8,
    (Action.FREEZE, Part.AGENT): 8,
    (Action.CUT, Part.AGENT): 12,
    (Action.KILL, Part.KEEPER): 7,
    (Action.FREEZE, Part.KEEPER): 7,
    (Action.KILL, Part.NODE): 7,
    (Action.FREEZE, Part.NODE): 7,
    (Action.FREEZE, Part.HEAD): 3,
    (Action.SLOW, Part.AGENT): 8,
    (Action.OVERLOAD, Part.NODE): 4,
    (Action.FILL, Part.DISK): 5,
}
_TARGETS = {
    Part.SERVER: SERVERS,
    Part.SERVICE: SERVICES,
    Part.CLIENT: (CLIENT,),
    Part.HEAD: ("head",),
}
_LASTS_S = (0.5, 11.0)  # From a blip to twice the shortest grace.
_GAP_S = (1.0, 5.5)
_CLOSE_GAP_S = (0.0, 1.0)
_CLOSE_SHARE = 0.25
_PARTIAL_SHARE = 0.3
_SLOW_LINK = (256_000, 0.3)  # In bits a second, and its round trip in seconds.
_BURST_TASKS = 200
_LEFT_FREE_BYTES = 16 << 20  # The node calls that full, while the jobs' own writes still succeed.


class Blow(NamedTuple):
    """A fault that is yet to be inflicted."""

    after_s: float
    action: Action
    part: Part
    target: str
    lasts_s: float
    peers: tuple[str, ...]
    """The servers that a cut parts the target from."""

    @property
    def claims(self) -> list[str]:
        """What no other fault may act on meanwhile, in one order for all."""
        if self.action is Action.CUT:
            return [f"{self.target} links"]
        if self.action in (Action.SLOW, Action.FILL):
            return [f"{self.target} {self.action}"]
        if self.action is Action.OVERLOAD:  # All nodes share this machine's CPUs.
            return [self.action]
        own = {Part.HEAD: [*SERVERS, *SERVICES], Part.KEEPER: [f"{self.target} keepers"]}
        own[Part.NODE] = [self.target, *own[Part.KEEPER]]
        return own.get(self.part, [self.target])


def draw(rng: random.Random) -> Iterator[Blow]:
    """Some follow hard on the one before, and on the same node, so that faults compound."""
    node = NODES[0]
    while True:
        [(action, part)] = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        is_close = rng.random() < _CLOSE_SHARE
        node = node if is_close else rng.choice(NODES)
        target = rng.choice(_TARGETS.get(part, (node,)))
        peers = [server for server in SERVERS if server != target]
        if rng.random() < _PARTIAL_SHARE:
            peers.remove(rng.choice(peers))
        after_s = rng.uniform(*(_CLOSE_GAP_S if is_close else _GAP_S))
        yield Blow(after_s, action, part, target, rng.uniform(*_LASTS_S), tuple(peers))


def inflict(rig: Rig, blow: Blow) -> Fault | None:
    """Strike, wait and heal. None means that the node had no keeper or own disk to strike."""
    if blow.part is Part.DISK and blow.target not in rig.disks:
        return None
    with contextlib.ExitStack() as claims:
        for claim in blow.claims:
            claims.enter_context(rig.claims[claim])
        keeper = None
        if blow.part is Part.KEEPER and not (keeper := next(iter(rig.keepers(blow.target)), None)):
            return None
        began_at = time.time()
        heal = _STRIKES[blow.action](rig, blow, keeper)
        time.sleep(blow.lasts_s)
        healed_at = time.time()
        heal()
        if blow.action is Action.KILL:
            healed_at = time.time()
    return Fault(blow.action, blow.part, blow.target, began_at, healed_at, keeper and keeper.pid)


Heal = Callable[[], None]


def _kill(rig: Rig, blow: Blow, keeper: psutil.Process | None) -> Heal:
    if keeper:
        processes.send([keeper], signal.SIGKILL)
        return lambda: None
    if blow.part is Part.NODE:
        rig.cluster.kill_node(blow.target)
    else:
        rig.cluster[blow.target].kill()
    return lambda: rig.revive(blow.target)


def _freeze(rig: Rig, blow: Blow, keeper: psutil.Process | None) -> Heal:
    if blow.part is Part.NODE:
        frozen = freeze_node(rig.cluster, blow.target)
    elif blow.part is Part.HEAD:
        parents = [rig.cluster[name].process for name in blow.claims]
        frozen = [*parents, *(child for parent in parents for child in parent.children())]
        processes.send(frozen, signal.SIGSTOP)
    else:
        process = keeper or rig.cluster[blow.target].process
        frozen = [process, *(process.children() if blow.part is Part.SERVER else ())]
        processes.send(frozen, signal.SIGSTOP)
    return lambda: processes.send(frozen, signal.SIGCONT)


def _cut(rig: Rig, blow: Blow, _keeper: psutil.Process | None) -> Heal:
    cut = rig.network.cut(blow.target, blow.peers)
    return lambda: rig.network.heal(cut)


def _slow(rig: Rig, blow: Blow, _keeper: psutil.Process | None) -> Heal:
    link = rig.network.slow(blow.target, *_SLOW_LINK)
    return lambda: rig.network.speed_up(link)


def _overload(rig: Rig, blow: Blow, _keeper: psutil.Process | None) -> Heal:
    """Send the node a burst of tiny tasks, which are no part of the checked workload."""
    tiny = {"cpus": 0.001, "array": f"1-{_BURST_TASKS}", "require": {"node": blow.target}}
    job = rig.client.submit(["sleep", "600"], priority=1, **tiny)
    return lambda: rig.client.cancel(job)


def _fill(rig: Rig, blow: Blow, _keeper: psutil.Process | None) -> Heal:
    path = rig.disks[blow.target] / "filler"
    with path.open("wb") as file, contextlib.suppress(OSError):
        size = shutil.disk_usage(path).free - _LEFT_FREE_BYTES
        os.posix_fallocate(file.fileno(), 0, size)
    return path.unlink


_STRIKES = {
    Action.KILL: _kill,
    Action.FREEZE: _freeze,
    Action.CUT: _cut,
    Action.SLOW: _slow,
    Action.OVERLOAD: _overload,
    Action.FILL: _fill,
}
