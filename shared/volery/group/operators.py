"""The group as its users see it."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from volery.errors import VoleryError
from volery.group import flows, shares
from volery.group.calls import Call
from volery.group.folding import Reduction
from volery.group.frames import Converter
from volery.group.mesh import Mesh
from volery.group.spec import Settings, Spec

T = TypeVar("T")

_MOST_RANKS_FLAT = 32


class Group:
    """The ranks of a task. Every one of them must make the same calls, in the same order.

    A call takes a `Spec`, the same settings by keyword, or both. It returns only after every
    rank has made it. If it fails on one rank it raises on all, and the group is at an end.
    """

    def __init__(self, mesh: Mesh, timeout_s: float) -> None:
        """Use `join`."""
        mesh.join(timeout_s)
        self.rank: int = mesh.rank
        self.size: int = mesh.size
        self._mesh = mesh
        weakref.finalize(self, mesh.leave)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._mesh.leave(None if isinstance(error, SystemExit) and not error.code else error)

    def close(self) -> None:
        """Leave the group, without waiting for the others."""
        self._mesh.leave()

    def barrier(self) -> None:
        """Return once every rank has called it."""
        with self._mesh.calling("barrier"):
            self._mesh.agree(Call("barrier"))
            self._mesh.confirm()

    def broadcast(
        self, value: T | None = None, spec: Spec | None = None, **settings: Unpack[Settings]
    ) -> T:
        """The root's value."""
        with self._mesh.calling("broadcast"):
            spec, call = self._declare("broadcast", spec, settings)
            _, route = self._mesh.agree(call)
            result: T = flows.broadcast(self._mesh, route, Converter(spec), value)
            self._mesh.confirm()
            return result

    def scatter(
        self,
        items: T | None = None,
        spec: Spec | None = None,
        *,
        counts: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        **settings: Unpack[Settings],
    ) -> T:
        """This rank's slice of the root's items. Only the root's `counts` and `order` are read.

        The ranks help themselves in `order`: to `counts` items each, or else evenly, the first
        ones to one more.
        """
        with self._mesh.calling("scatter"):
            spec, call = self._declare("scatter", spec, settings)
            share_of = self._divide(call, items, counts, order)
            _, route = self._mesh.agree(call)
            share: T = flows.scatter(self._mesh, route, Converter(spec), share_of)
            self._mesh.confirm()
            return share

    def gather(
        self, value: T, spec: Spec | None = None, **settings: Unpack[Settings]
    ) -> list[T] | None:
        """On the root, every rank's value in rank order. On the others, None."""
        with self._mesh.calling("gather"):
            spec, call = self._declare("gather", spec, settings)
            _, route = self._mesh.agree(call)
            values = flows.gather(self._mesh, route, Converter(spec), value, call.takers(self.size))
            self._mesh.confirm()
            return values

    def allgather(
        self, value: T, spec: Spec | None = None, **settings: Unpack[Settings]
    ) -> list[T]:
        """Every rank's value, in rank order."""
        with self._mesh.calling("allgather"):
            spec, call = self._declare("allgather", spec, settings)
            _, route = self._mesh.agree(call)
            values = flows.allgather(
                self._mesh, route, Converter(spec), value, call.takers(self.size)
            )
            self._mesh.confirm()
            return values

    def reduce(self, value: T, spec: Spec | None = None, **settings: Unpack[Settings]) -> T | None:
        """On the root, the ranks' values summed, or folded with `reduce`. On the others, None."""
        with self._mesh.calling("reduce"):
            spec, call = self._declare("reduce", spec, settings)
            result: T | None = Reduction(self._mesh, spec, call, value).run(to_all=False)
            self._mesh.confirm()
            return result

    def allreduce(self, value: T, spec: Spec | None = None, **settings: Unpack[Settings]) -> T:
        """The ranks' values summed, or folded with `reduce`: the same bits on every rank."""
        with self._mesh.calling("allreduce"):
            spec, call = self._declare("allreduce", spec, settings)
            reduction = Reduction(self._mesh, spec, call, value)
            result: T = reduction.run(to_all=True)
            # An array that has come down the tree shows that all took part, and needs no decoding.
            if not (call.routing == "tree" and reduction.streams_elements):
                self._mesh.confirm()
            return result

    def reduce_scatter(
        self,
        value: T,
        spec: Spec | None = None,
        *,
        counts: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        **settings: Unpack[Settings],
    ) -> T:
        """This rank's slice of what `reduce` gives, cut as `scatter` would cut it."""
        with self._mesh.calling("reduce_scatter"):
            spec, call = self._declare("reduce_scatter", spec, settings)
            call = call._replace(counts=_listed(counts), order=_listed(order))
            reduction = Reduction(self._mesh, spec, call, value)
            share_of = self._divide(call, reduction.run(to_all=False), counts, order)
            share: T = flows.scatter(self._mesh, reduction.route, Converter(spec), share_of)
            self._mesh.confirm()
            return share

    def _declare(self, operation: str, spec: Spec | None, settings: Settings) -> tuple[Spec, Call]:
        """Merge the settings, and put them as the ranks will compare them."""
        if not isinstance(spec, Spec | None):
            raise VoleryError("invalid", f"expected a Spec or settings by keyword, not {spec!r}")
        if unknown := settings.keys() - Settings.__annotations__.keys():
            known = ", ".join(Settings.__annotations__)
            raise VoleryError("invalid", f"{min(unknown)} is not a setting; there are {known}")
        spec = spec | Spec(**settings) if spec else Spec(**settings)
        root, takes_part = int(spec.root or 0), spec.root_takes_part in (None, True)
        if root >= self.size:
            raise VoleryError("invalid", f"root is {root}, but the last rank is {self.size - 1}")
        if self.size == 1 and not takes_part and operation != "broadcast":
            raise VoleryError("invalid", "the root takes no part, and there is no other rank")
        # A tree saves shares no traffic. It only saves the root a connection to every rank.
        goes_straight = operation in ("scatter", "gather") and self.size <= _MOST_RANKS_FLAT
        routing = spec.routing or ("flat" if goes_straight else "tree")
        codec, chunker, reduce = map(_name, (spec.codec, spec.chunker, spec.reduce))
        return spec, Call(operation, root, routing, takes_part, codec, chunker, reduce)

    def _divide(
        self, call: Call, items: Any, counts: Sequence[int] | None, order: Sequence[int] | None
    ) -> Callable[[int], Any]:
        cuts: dict[int, slice] = {}
        if self.rank == call.root:
            cuts = shares.divide(_length(items), call.takers(self.size), counts, order)
        return lambda rank: items[cuts.get(rank, slice(0))]


def _length(items: Any) -> int:
    if not isinstance(items, Mapping):
        with contextlib.suppress(TypeError, IndexError):
            items[:0]
            return len(items)
    what = "an array with no axis" if isinstance(items, np.ndarray) else f"a {type(items).__name__}"
    raise VoleryError("invalid", f"cannot scatter {what}: it must have a length and slices")


def _listed(numbers: Any) -> str | None:
    """The same for a list, a range and an array. Whether they are valid is the root's to say."""
    return None if numbers is None else str(np.asarray(numbers).tolist())


def _name(setting: object) -> str | None:
    """What is the same on every rank, as an object's address is not."""
    if setting is None or isinstance(setting, str):
        return setting
    return str(getattr(setting, "__name__", type(setting).__name__))
