"""A rank's connections, and the course of every call: agree, move the data, confirm.

The backbone is a tree that depends on the placement alone. Neighbours in it compare their calls, so
any disagreement shows on some edge, and the watchers carry the news to everyone. Reductions follow
it too, because noise in a measurement must not change the order of a sum. Other routes, flat or by
measured distance, are connected on first use.
"""

import contextlib
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from volery.errors import VoleryError
from volery.group import steps
from volery.group.calls import Call, disagreement
from volery.group.channel import Channel, Severed
from volery.group.door import Caller, Door, Purpose
from volery.group.routing import Edge, Tree, flat_edges, tree_edges
from volery.group.steps import Step
from volery.group.watch import Alarmed, Watch
from volery.group.watcher import Notice
from volery.messages.protocol import Gang

_LENGTH = struct.Struct("!I")
_LONGEST_RETRANSMIT_S = 120
_EXPLANATION_S = 2
_MOMENTS_PER_LOOK = 10
_ON_BACKBONE = ("barrier", "reduce", "allreduce", "reduce_scatter")


class Route(NamedTuple):
    """Where one rank stands in a call."""

    rank: int
    tree: Tree
    above: Channel | None
    below: list[Channel]


class Mesh:
    def __init__(self, gang: Gang, departed: Callable[[], int | None] = lambda: None) -> None:
        """`departed` asks the cluster for a rank that has ended."""
        self.rank, self.size = gang.rank, len(gang.peers)
        self.failed_by_peer = False
        self._gang = gang
        self._departed = departed
        self._backbone = Tree(self.size, tree_edges(gang.peers), root=0)
        self._trees: dict[tuple[str, int], tuple[Tree, bool]] = {}
        self._channels: dict[int, Channel] = {}
        self._pid = os.getpid()
        self._busy = threading.Lock()
        self._end: Notice | None = None
        # When a cut heals, TCP may take as long again to try its next retransmission.
        self._patience_s = gang.grace_s + min(gang.grace_s, _LONGEST_RETRANSMIT_S)
        self._door: Door | None = None
        self._watch = Watch()

    def join(self, timeout_s: float) -> None:
        with self.calling("join"):
            if self.size > 1:
                self._door = Door(self._gang, self._patience_s)
                self._watch.start(self._patience_s)
            self._connect(self._backbone, list(Purpose), timeout_s)
            self.confirm()

    def leave(self, error: BaseException | None = None) -> None:
        """The others' calls fail from their next one on. One that we have finished is not hurt."""
        what = f"failed: {_describe(error)}" if error else "has left the group"
        self._close(Notice(self._watch.call, "unavailable", f"{self._name(self.rank)} {what}"))

    @contextlib.contextmanager
    def calling(self, operation: str) -> Iterator[None]:
        """Whatever goes wrong inside ends the group, on every rank."""
        if os.getpid() != self._pid:
            raise VoleryError("invalid", f"{operation}: a forked process is not part of the group")
        if self._end:
            raise VoleryError(self._end.code, f"{operation}: {self._end.message}")
        if not self._busy.acquire(blocking=False):
            raise VoleryError("conflict", f"{operation}: another call of the group is under way")
        self._watch.call += 1
        try:
            yield
        except Alarmed as alarm:
            self.failed_by_peer = True
            self._close(alarm.notice)
            raise VoleryError(alarm.notice.code, f"{operation}: {alarm.notice.message}") from None
        except BaseException as error:
            code = error.code if isinstance(error, VoleryError) else "unavailable"
            message = f"{self._name(self.rank)} failed in {operation}: {_describe(error)}"
            self._close(Notice(self._watch.call - 1, code, message))
            raise
        finally:
            self._busy.release()

    def agree(self, call: Call) -> tuple[Call, Route]:
        """Compare calls with the neighbours. Returns ours, with the operand if it had none."""
        said = call.encode()
        calls = {self.rank: call}

        def compare(channel: Channel) -> Step[None]:
            yield from channel.send(_LENGTH.pack(len(said)) + said)
            (length,) = _LENGTH.unpack((yield from channel.read(_LENGTH.size)))
            if (heard := (yield from channel.read(length))) != said:
                calls[channel.peer] = Call.decode(heard)
                if difference := disagreement(calls):
                    raise self._alarm("conflict", difference)

        neighbours = self._backbone.neighbours[self.rank]
        self.run(*(compare(self._channels[rank]) for rank in neighbours))
        operand = next((other.operand for other in calls.values() if other.operand), None)
        tree, is_on_backbone = self._tree_for(call)
        if not is_on_backbone:
            self.confirm()  # Data will go to ranks that have not been asked.
            self._connect(tree, [Purpose.DATA], self._patience_s)
        return call._replace(operand=operand), self._route(tree)

    def confirm(self) -> None:
        """Return once every rank has come this far."""
        self.run(_wave(self._route(self._backbone)))

    def channel_to(self, rank: int) -> Channel:
        return self._channels[rank]

    def run(self, *work: Step[Any]) -> list[Any]:
        try:
            return steps.run(work, self._watch)
        except Severed as severed:
            # The peer may only have hung up because of a third rank, whom a notice will name.
            with contextlib.suppress(steps.Overdue):
                steps.run([_idle()], self._watch, _EXPLANATION_S)
            ends = f"{self._name(self.rank)} lost its connection to {self._name(severed.peer)}"
            raise self._alarm("unavailable", f"{ends}: {severed.cause}") from None

    def _tree_for(self, call: Call) -> tuple[Tree, bool]:
        """And whether all its edges are the backbone's."""
        is_fixed = call.routing == "tree" and call.operation in _ON_BACKBONE
        kind = "backbone" if is_fixed else call.routing
        if (kind, call.root) not in self._trees:
            edges = self._edges(kind, call.root)
            is_on_backbone = all(a in self._backbone.neighbours[b] for a, b in edges)
            self._trees[kind, call.root] = Tree(self.size, edges, call.root), is_on_backbone
        return self._trees[kind, call.root]

    def _edges(self, kind: str, root: int) -> list[Edge]:
        if kind == "flat":
            return flat_edges(self.size, root)
        return tree_edges(self._gang.peers, self._gang.links if kind == "tree" else ())

    def _route(self, tree: Tree) -> Route:
        above = None if self.rank == tree.root else self._channels[tree.parent[self.rank]]
        below = [self._channels[child] for child in tree.children[self.rank]]
        return Route(self.rank, tree, above, below)

    def _connect(self, tree: Tree, purposes: list[Purpose], timeout_s: float) -> None:
        """Dial the parent and admit the children, as far as we are not connected yet."""
        ranks = set(tree.neighbours[self.rank]) - self._channels.keys()
        missing = {(rank, purpose) for rank in ranks for purpose in purposes}
        if not (missing and (door := self._door)):
            return
        upward = {caller for caller in missing if caller[0] == tree.parent.get(self.rank)}

        def keep(caller: Caller, connection: socket.socket) -> None:
            rank, purpose = caller
            missing.remove(caller)
            if purpose == Purpose.WATCH:
                self._watch.adopt(self._name(rank), connection)
            else:
                self._channels[rank] = Channel(rank, connection)

        def dial(caller: Caller) -> Step[None]:
            keep(caller, (yield from door.dial(*caller)))

        def admit() -> Step[None]:
            while awaited := missing - upward:
                keep(*(yield from door.admit(awaited)))

        # Until the watchers are connected, nobody else would notice a rank that never comes.
        lookout = [self._look_out(missing)] if Purpose.WATCH in purposes else []
        try:
            steps.run([admit(), *map(dial, upward), *lookout], self._watch, timeout_s)
        except steps.Overdue:
            absent = self._name(min(missing)[0])
            message = f"{absent} did not connect with rank {self.rank} within {timeout_s:g} s"
            raise self._alarm("timeout", message) from None

    def _look_out(self, missing: set[Caller]) -> Step[None]:
        for moments in itertools.count(1):
            if not missing:
                return
            if moments % _MOMENTS_PER_LOOK == 0 and (rank := self._departed()) is not None:
                raise self._alarm("unavailable", f"{self._name(rank)} ended without joining")
            yield None

    def _alarm(self, code: str, message: str) -> Alarmed:
        return Alarmed(Notice(self._watch.call - 1, code, message))

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._gang.peers[rank].node}"

    def _close(self, notice: Notice) -> None:
        if self._end or os.getpid() != self._pid:
            return
        self._end = notice
        if self._door:
            self._door.close()
        self._watch.leave(notice)
        for channel in self._channels.values():
            channel.socket.close()


def _wave(route: Route) -> Step[None]:
    """Up to the root and down again."""
    for child in route.below:
        yield from child.read(1)
    if route.above:
        yield from route.above.send(b"^")
        yield from route.above.read(1)
    for child in route.below:
        yield from child.send(b"v")


def _idle() -> Step[None]:
    while True:
        yield None


def _describe(error: BaseException) -> str:
    if isinstance(error, VoleryError):
        return error.message
    return f"{type(error).__name__}: {error}".removesuffix(": ")
