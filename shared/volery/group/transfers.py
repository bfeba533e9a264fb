"""Implements broadcast, scatter, gather and allgather, by passing values along a route's tree."""

from collections.abc import Callable, Iterable
from typing import Any

from volery.group import frames
from volery.group.channel import PeerChannel
from volery.group.frames import Converter, Frame
from volery.group.mesh import Mesh, Route
from volery.group.steps import Step

_Received = dict[int, Iterable[Frame]]


def broadcast(mesh: Mesh, route: Route, converter: Converter, value: Any) -> Any:
    if route.parent:
        step = frames.receive(route.parent, route.children)
    else:
        step = frames.send(converter.encode(value), route.children)
    return converter.decode(mesh.run(step)[0])


def scatter(mesh: Mesh, route: Route, converter: Converter, share_of: Callable[[int], Any]) -> Any:
    """Send `share_of(rank)` from the root to each rank, and return this rank's share."""

    def send_shares(child: PeerChannel) -> Step[None]:
        for rank in route.tree.subtree(child.peer):
            yield from frames.send(converter.encode(share_of(rank), is_share=True), [child])

    def receive_shares(parent: PeerChannel) -> Step[list[Frame]]:
        own = yield from frames.receive(parent)
        for child in route.children:
            for _ in route.tree.subtree(child.peer):
                yield from frames.relay(parent, child)
        return own

    if route.parent:
        return converter.decode(mesh.run(receive_shares(route.parent))[0])
    mesh.run(*map(send_shares, route.children))
    return converter.decode(converter.encode(share_of(route.rank), is_share=True))


def gather(mesh: Mesh, route: Route, converter: Converter, value: Any) -> list[Any] | None:
    own = converter.encode(value)
    if route.parent:
        mesh.run(_send_up(route, route.parent, own))
        return None
    received: _Received = {route.rank: own}
    mesh.run(*(_collect(it, route.tree.subtree(it.peer), [], received) for it in route.children))
    return [converter.decode(received[rank]) for rank in route.call.participants(mesh.size)]


def allgather(mesh: Mesh, route: Route, converter: Converter, value: Any) -> list[Any]:
    """Return all ranks' values. They flow down from the root while others still flow up."""
    own = converter.encode(value)
    received: _Received = {}
    root_first = route.tree.subtree(route.tree.root)
    root_takes_part = route.call.root_takes_part

    def reflect_at_root() -> Step[None]:
        if root_takes_part:
            received[route.rank] = yield from frames.send(own, route.children)
        for child in route.children:
            yield from _collect(child, route.tree.subtree(child.peer), route.children, received)

    if route.parent:
        senders = root_first if root_takes_part else root_first[1:]
        down = _collect(route.parent, senders, route.children, received)
        mesh.run(_send_up(route, route.parent, own), down)
    else:
        mesh.run(reflect_at_root())
    return [converter.decode(received[rank]) for rank in route.call.participants(mesh.size)]


def _send_up(route: Route, parent: PeerChannel, own: Iterable[Frame]) -> Step[None]:
    yield from frames.send(own, [parent])
    for child in route.children:
        for _ in route.tree.subtree(child.peer):
            yield from frames.relay(child, parent)


def _collect(
    source: PeerChannel, ranks: list[int], targets: list[PeerChannel], received: _Received
) -> Step[None]:
    for rank in ranks:
        received[rank] = yield from frames.receive(source, targets)
