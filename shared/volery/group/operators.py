"""The public API of a group: `join`, and the collective operations of `Group`."""

import atexit
import contextlib
import os
import socket
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from volery import task
from volery.errors import VoleryError
from volery.group import shares, transfers
from volery.group.calls import CallSignature
from volery.group.frames import Converter
from volery.group.mesh import Mesh
from volery.group.reduction import Reduction
from volery.group.spec import Spec, SpecFields
from volery.messages.protocol import Gang, Peer

T = TypeVar("T")

_MAX_FLAT_RANKS = 32

_EXIT_DELAY_S = 1


class Group:
    """The ranks of a task. All of them must make the same calls, in the same order.

    A call takes a `Spec`, the same settings as keywords, or both. It returns only after every rank
    has made it. If it fails on one rank, it raises on all of them, and the group cannot be used
    again.
    """

    def __init__(self, mesh: Mesh, timeout_s: float) -> None:
        """Connect the ranks. Programs call `join`, not this."""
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
            self._mesh.agree(CallSignature("barrier"))
            self._mesh.confirm()

    def broadcast(
        self, value: T | None = None, spec: Spec | None = None, **settings: Unpack[SpecFields]
    ) -> T:
        """Return the root's `value` on every rank."""
        result: T = self._transfer("broadcast", transfers.broadcast, value, spec, settings)
        return result

    def scatter(
        self,
        items: T | None = None,
        spec: Spec | None = None,
        *,
        counts: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
        **settings: Unpack[SpecFields],
    ) -> T:
        """Return this rank's slice of the root's `items`. Only the root's arguments decide it.

        Slices are handed out to the ranks in `order`, with the sizes in `counts`. By default they
        are in rank order and as even as possible, with the larger slices first.
        """
        with self._mesh.calling("scatter"):
            spec, call = self._prepare("scatter", spec, settings)
            share_of = self._divide(call, items, counts, order)
            route = self._mesh.agree(call)
            share: T = transfers.scatter(self._mesh, route, Converter(spec), share_of)
            self._mesh.confirm()
            return share

    def gather(
        self, value: T, spec: Spec | None = None, **settings: Unpack[SpecFields]
    ) -> list[T] | None:
        """Return every rank's value, in rank order, on the root. Return None on other ranks."""
        values: list[T] | None = self._transfer("gather", transfers.gather, value, spec, settings)
        return values

    def allgather(
        self, value: T, spec: Spec | None = None, **settings: Unpack[SpecFields]
    ) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values: list[T] = self._transfer("allgather", transfers.allgather, value, spec, settings)
        return values

    def reduce(
        self, value: T, spec: Spec | None = None, **settings: Unpack[SpecFields]
    ) -> T | None:
        """Combine the ranks' values with `reduce`, by default `+`. Only the root gets a result."""
        with self._mesh.calling("reduce"):
            spec, call = self._prepare("reduce", spec, settings)
            result: T | None = Reduction(self._mesh, spec, call, value).run(to_all=False)
            self._mesh.confirm()
            return result

    def allreduce(self, value: T, spec: Spec | None = None, **settings: Unpack[SpecFields]) -> T:
        """Combine the ranks' values as `reduce` does. All ranks get a bit-identical result."""
        with self._mesh.calling("allreduce"):
            spec, call = self._prepare("allreduce", spec, settings)
            reduction = Reduction(self._mesh, spec, call, value)
            result: T = reduction.run(to_all=True)
            # A streamed array proves that all ranks took part, and cannot fail to decode.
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
        **settings: Unpack[SpecFields],
    ) -> T:
        """Combine the ranks' values as `reduce` does, and split the result as `scatter` does."""
        with self._mesh.calling("reduce_scatter"):
            spec, call = self._prepare("reduce_scatter", spec, settings)
            call = call._replace(counts=_format_numbers(counts), order=_format_numbers(order))
            reduction = Reduction(self._mesh, spec, call, value)
            share_of = self._divide(call, reduction.run(to_all=False), counts, order)
            share: T = transfers.scatter(self._mesh, reduction.route, Converter(spec), share_of)
            self._mesh.confirm()
            return share

    def _transfer(
        self,
        name: str,
        move: Callable[..., Any],
        value: Any,
        spec: Spec | None,
        settings: SpecFields,
    ) -> Any:
        """Run the collective call `name`, whose data is moved by a function of `transfers`."""
        with self._mesh.calling(name):
            spec, call = self._prepare(name, spec, settings)
            result = move(self._mesh, self._mesh.agree(call), Converter(spec), value)
            self._mesh.confirm()
            return result

    def _prepare(
        self, operation: str, spec: Spec | None, settings: SpecFields
    ) -> tuple[Spec, CallSignature]:
        """Merge and check the settings. Return them, and the signature that the ranks compare."""
        if not isinstance(spec, Spec | None):
            raise VoleryError("invalid", f"expected a Spec or settings by keyword, not {spec!r}")
        if unknown := settings.keys() - SpecFields.__annotations__.keys():
            known = ", ".join(SpecFields.__annotations__)
            raise VoleryError("invalid", f"{min(unknown)} is not a setting; there are {known}")
        spec = spec | Spec(**settings) if spec else Spec(**settings)
        root, takes_part = int(spec.root or 0), spec.root_takes_part in (None, True)
        if root >= self.size:
            raise VoleryError("invalid", f"root is {root}, but the last rank is {self.size - 1}")
        if self.size == 1 and not takes_part and operation != "broadcast":
            raise VoleryError("invalid", "the root takes no part, and there is no other rank")
        # For scatter and gather a tree saves no traffic, only the root's connections to each rank.
        prefers_flat = operation in ("scatter", "gather") and self.size <= _MAX_FLAT_RANKS
        routing = spec.routing or ("flat" if prefers_flat else "tree")
        codec, chunker, reduce = map(_name, (spec.codec, spec.chunker, spec.reduce))
        return spec, CallSignature(operation, root, routing, takes_part, codec, chunker, reduce)

    def _divide(
        self,
        call: CallSignature,
        items: Any,
        counts: Sequence[int] | None,
        order: Sequence[int] | None,
    ) -> Callable[[int], Any]:
        """Return a function from a rank to its slice of `items`. Only the root may call it."""
        slices: dict[int, slice] = {}
        if self.rank == call.root:
            slices = shares.divide(_length(items), call.participants(self.size), counts, order)
        return lambda rank: items[slices.get(rank, slice(0))]


def join(timeout_s: float = 600) -> Group:
    """Connect to the other ranks of this task, waiting up to `timeout_s` for them to do the same.

    Outside a job the group has this process as its only rank.
    """
    if "VOLERY_SOCKET" in os.environ:
        gang = task.gang()
    else:
        here = Peer(socket.gethostname(), socket.gethostname(), address="", port=0)
        gang = Gang(rank=0, peers=[here], secret="", links=[], grace_s=0)
    mesh = Mesh(gang, departed=lambda: task.gang().departed)
    atexit.register(_delay_exit_if_peer_failed, mesh)
    return Group(mesh, timeout_s)


def _delay_exit_if_peer_failed(mesh: Mesh) -> None:
    """Delay this rank's exit, so that the job's status names the rank that really failed first."""
    if mesh.failed_by_peer:
        time.sleep(_EXIT_DELAY_S)


def _length(items: Any) -> int:
    if not isinstance(items, Mapping):
        with contextlib.suppress(TypeError, IndexError):
            items[:0]
            return len(items)
    what = "an array with no axis" if isinstance(items, np.ndarray) else f"a {type(items).__name__}"
    raise VoleryError("invalid", f"cannot scatter {what}: it must have a length and slices")


def _format_numbers(numbers: Any) -> str | None:
    """Format a list, range or array of numbers the same way, for comparison among the ranks."""
    return None if numbers is None else str(np.asarray(numbers).tolist())


def _name(setting: object) -> str | None:
    """Return a name for a codec or function that, unlike its `repr`, is equal on every rank."""
    if setting is None or isinstance(setting, str):
        return setting
    return str(getattr(setting, "__name__", type(setting).__name__))
