"""How values move along a route: the same one to all, a share to each, or one from each."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from volery.group import frames
from volery.group.channel import Channel
from volery.group.frames import Converter, Frame
from volery.group.mesh import Mesh, Route
from volery.group.steps import Step


def broadcast(mesh: Mesh, route: Route, converter: Converter, value: Any) -> Any:
    if route.above:
        step = frames.receive(route.above, route.below)
    else:
        step = frames.send(converter.encode(value), route.below)
    return converter.decode(mesh.run(step)[0])


def scatter(mesh: Mesh, route: Route, converter: Converter, share_of: Callable[[int], Any]) -> Any:
    """Only the root's `share_of` is called."""

    def deal(child: Channel) -> Step[None]:
        for rank in route.tree.branch(child.peer):
            yield from frames.send(converter.encode(share_of(rank), is_share=True), [child])

    def take(parent: Channel) -> Step[list[Frame]]:
        own = yield from frames.receive(parent)
        for child in route.below:
            for _ in route.tree.branch(child.peer):
                yield from frames.relay(parent, child)
        return own

    if route.above:
        return converter.decode(mesh.run(take(route.above))[0])
    mesh.run(*map(deal, route.below))
    return converter.decode(converter.encode(share_of(route.rank), is_share=True))


def gather(
    mesh: Mesh, route: Route, converter: Converter, value: Any, takers: Sequence[int]
) -> list[Any] | None:
    own = converter.encode(value)
    if route.above:
        mesh.run(_pass_up(route, route.above, own))
        return None
    found: dict[int, Iterable[Frame]] = {route.rank: own}
    mesh.run(*(_collect(child, route.tree.branch(child.peer), [], found) for child in route.below))
    return [converter.decode(found[rank]) for rank in takers]


def allgather(
    mesh: Mesh, route: Route, converter: Converter, value: Any, takers: Sequence[int]
) -> list[Any]:
    """Values come down from the root while others are still on their way up."""
    own = converter.encode(value)
    found: dict[int, Iterable[Frame]] = {}
    root_first = route.tree.branch(route.tree.root)
    root_takes_part = len(takers) == len(root_first)

    def turn_round() -> Step[None]:
        if root_takes_part:
            found[route.rank] = yield from frames.send(own, route.below)
        for child in route.below:
            yield from _collect(child, route.tree.branch(child.peer), route.below, found)

    if route.above:
        coming = root_first if root_takes_part else root_first[1:]
        mesh.run(
            _pass_up(route, route.above, own), _collect(route.above, coming, route.below, found)
        )
    else:
        mesh.run(turn_round())
    return [converter.decode(found[rank]) for rank in takers]


def _pass_up(route: Route, parent: Channel, own: Iterable[Frame]) -> Step[None]:
    yield from frames.send(own, [parent])
    for child in route.below:
        for _ in route.tree.branch(child.peer):
            yield from frames.relay(child, parent)


def _collect(
    source: Channel, ranks: list[int], onward: list[Channel], found: dict[int, Iterable[Frame]]
) -> Step[None]:
    for rank in ranks:
        found[rank] = yield from frames.receive(source, onward)
