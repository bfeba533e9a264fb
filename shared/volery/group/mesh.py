"""Holds a rank's connections, and runs each call's three phases: agree, move data, confirm.

The *backbone* is a tree that depends only on where the ranks were placed. Neighbours in it compare
their calls, so any disagreement shows on some edge, and the watchers then tell every rank.
Reductions use the backbone too, because measurement noise must not change the order of a sum. Other
trees, flat or by measured distance, are connected on first use.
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
from volery.group.calls import CallSignature, disagreement
from volery.group.channel import ConnectionLost, PeerChannel
from volery.group.connector import Caller, Connector, Purpose
from volery.group.routing import Tree, flat_edges, tree_edges
from volery.group.steps import Step
from volery.group.watcher import Notice
from volery.group.watcher_client import GroupFailed, WatcherClient
from volery.messages.protocol import Gang

_LENGTH = struct.Struct("!I")
_MAX_RETRANSMIT_S = 120
_AWAIT_NOTICE_S = 2
_RETRIES_PER_CHECK = 10
_ON_BACKBONE = ("barrier", "reduce", "allreduce", "reduce_scatter")


class Route(NamedTuple):
    """An agreed call, the tree that its data follows, and this rank's channels in that tree."""

    call: CallSignature
    rank: int
    tree: Tree
    parent: PeerChannel | None
    children: list[PeerChannel]


class Mesh:
    def __init__(self, gang: Gang, departed: Callable[[], int | None] = lambda: None) -> None:
        """`departed` asks the agent for the number of a rank that has already ended, if any has."""
        self.rank, self.size = gang.rank, len(gang.peers)
        self.failed_by_peer = False
        self._gang = gang
        self._departed = departed
        self._backbone = Tree(self.size, tree_edges(gang.peers), root=0)
        self._trees: dict[tuple[str, int], tuple[Tree, bool]] = {}
        self._channels: dict[int, PeerChannel] = {}
        self._pid = os.getpid()
        self._call_lock = threading.Lock()
        self._closed_by: Notice | None = None
        # When a cut heals, TCP may take as long again to try its next retransmission.
        self._silence_limit_s = gang.grace_s + min(gang.grace_s, _MAX_RETRANSMIT_S)
        self._connector: Connector | None = None
        self._watcher = WatcherClient()

    def join(self, timeout_s: float) -> None:
        with self.calling("join"):
            if self.size > 1:
                self._connector = Connector(self._gang, self._silence_limit_s)
                self._watcher.start(self._silence_limit_s)
            self._connect(self._backbone, list(Purpose), timeout_s)
            self.confirm()

    def leave(self, error: BaseException | None = None) -> None:
        """Leave the group. The others' later calls fail, but not those that this rank finished."""
        what = f"failed: {_describe(error)}" if error else "has left the group"
        self._close(Notice(self._watcher.call, "unavailable", f"{self._name(self.rank)} {what}"))

    @contextlib.contextmanager
    def calling(self, operation: str) -> Iterator[None]:
        """Wrap one collective call. Any exception inside it closes the group on every rank."""
        if os.getpid() != self._pid:
            raise VoleryError("invalid", f"{operation}: a forked process is not part of the group")
        if self._closed_by:
            raise VoleryError(self._closed_by.code, f"{operation}: {self._closed_by.message}")
        if not self._call_lock.acquire(blocking=False):
            raise VoleryError("conflict", f"{operation}: another call of the group is under way")
        self._watcher.call += 1
        try:
            yield
        except GroupFailed as failure:
            self.failed_by_peer = True
            self._close(notice := failure.notice)
            raise VoleryError(notice.code, f"{operation}: {notice.message}") from None
        except BaseException as error:
            code = error.code if isinstance(error, VoleryError) else "unavailable"
            message = f"{self._name(self.rank)} failed in {operation}: {_describe(error)}"
            self._close(Notice(self._watcher.call - 1, code, message))
            raise
        finally:
            self._call_lock.release()

    def agree(self, call: CallSignature) -> Route:
        """Check that the backbone neighbours make the same call, and return its connected route."""
        ours = call.encode()
        calls = {self.rank: call}

        def compare(channel: PeerChannel) -> Step[None]:
            yield from channel.send(_LENGTH.pack(len(ours)) + ours)
            (length,) = _LENGTH.unpack((yield from channel.read(_LENGTH.size)))
            if (theirs := (yield from channel.read(length))) != ours:
                calls[channel.peer] = CallSignature.decode(theirs)
                if difference := disagreement(calls):
                    raise self._failure("conflict", difference)

        neighbours = self._backbone.neighbours[self.rank]
        self.run(*(compare(self._channels[rank]) for rank in neighbours))
        operand = next((other.operand for other in calls.values() if other.operand), None)
        tree, is_on_backbone = self._tree_for(call)
        if not is_on_backbone:
            self.confirm()  # Data will go to ranks whose calls we have not compared with ours.
            self._connect(tree, [Purpose.DATA], self._silence_limit_s)
        return Route(call._replace(operand=operand), self.rank, tree, *self._channels_in(tree))

    def confirm(self) -> None:
        """Wait until every rank has reached this point: a byte goes up the backbone and back."""
        self.run(_barrier(*self._channels_in(self._backbone)))

    def run(self, *work: Step[Any]) -> list[Any]:
        """Run the steps concurrently and return their results. A lost connection fails the call."""
        try:
            return steps.run(work, self._watcher)
        except ConnectionLost as lost:
            # The peer may have closed because a third rank failed. Wait for a notice that says so.
            with contextlib.suppress(steps.TimedOut):
                steps.run([(None for _ in itertools.count())], self._watcher, _AWAIT_NOTICE_S)
            ends = f"{self._name(self.rank)} lost its connection to {self._name(lost.peer)}"
            raise self._failure("unavailable", f"{ends}: {lost.cause}") from None

    def _tree_for(self, call: CallSignature) -> tuple[Tree, bool]:
        """Return the tree for a call's data, and whether all its edges are backbone edges."""
        is_fixed = call.routing == "tree" and call.operation in _ON_BACKBONE
        kind = "backbone" if is_fixed else call.routing
        if (kind, call.root) not in self._trees:
            if kind == "flat":
                edges = flat_edges(self.size, call.root)
            else:
                edges = tree_edges(self._gang.peers, self._gang.links if kind == "tree" else ())
            is_on_backbone = all(a in self._backbone.neighbours[b] for a, b in edges)
            self._trees[kind, call.root] = Tree(self.size, edges, call.root), is_on_backbone
        return self._trees[kind, call.root]

    def _channels_in(self, tree: Tree) -> tuple[PeerChannel | None, list[PeerChannel]]:
        parent = None if self.rank == tree.root else self._channels[tree.parent[self.rank]]
        return parent, [self._channels[child] for child in tree.children[self.rank]]

    def _connect(self, tree: Tree, purposes: list[Purpose], timeout_s: float) -> None:
        """Dial this rank's parent in `tree` and accept its children, unless already connected."""
        ranks = set(tree.neighbours[self.rank]) - self._channels.keys()
        missing = {(rank, purpose) for rank in ranks for purpose in purposes}
        if not (missing and (connector := self._connector)):
            return
        upward = {caller for caller in missing if caller[0] == tree.parent.get(self.rank)}

        def keep(caller: Caller, connection: socket.socket) -> None:
            rank, purpose = caller
            missing.remove(caller)
            if purpose == Purpose.WATCH:
                self._watcher.adopt(self._name(rank), connection)
            else:
                self._channels[rank] = PeerChannel(rank, connection)

        def dial(caller: Caller) -> Step[None]:
            keep(caller, (yield from connector.dial(*caller)))

        def accept() -> Step[None]:
            while awaited := missing - upward:
                keep(*(yield from connector.accept(awaited)))

        # Until the watchers are connected, only the agent can tell us of a rank that has ended.
        checks = [self._check_departures(missing)] if Purpose.WATCH in purposes else []
        try:
            steps.run([accept(), *map(dial, upward), *checks], self._watcher, timeout_s)
        except steps.TimedOut:
            absent = self._name(min(missing)[0])
            message = f"{absent} did not connect with rank {self.rank} within {timeout_s:g} s"
            raise self._failure("timeout", message) from None

    def _check_departures(self, missing: set[Caller]) -> Step[None]:
        """Until nobody is `missing`, ask now and then whether a rank has ended without joining."""
        for retries in itertools.count(1):
            if not missing:
                return
            if retries % _RETRIES_PER_CHECK == 0 and (rank := self._departed()) is not None:
                raise self._failure("unavailable", f"{self._name(rank)} ended without joining")
            yield None

    def _failure(self, code: str, message: str) -> GroupFailed:
        return GroupFailed(Notice(self._watcher.call - 1, code, message))

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._gang.peers[rank].node}"

    def _close(self, notice: Notice) -> None:
        if self._closed_by or os.getpid() != self._pid:
            return
        self._closed_by = notice
        if self._connector:
            self._connector.close()
        self._watcher.leave(notice)
        for channel in self._channels.values():
            channel.socket.close()


def _barrier(parent: PeerChannel | None, children: list[PeerChannel]) -> Step[None]:
    for child in children:
        yield from child.read(1)
    if parent:
        yield from parent.send(b"^")
        yield from parent.read(1)
    for child in children:
        yield from child.send(b"v")


def _describe(error: BaseException) -> str:
    if isinstance(error, VoleryError):
        return error.message
    return f"{type(error).__name__}: {error}".removesuffix(": ")
