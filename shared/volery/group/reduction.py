"""Implements reductions. Operands are combined in an order fixed by the route, never by timing."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volery.errors import VoleryError
from volery.group import frames, transfers
from volery.group.calls import CallSignature, Operand
from volery.group.channel import PeerChannel
from volery.group.codecs import PLAIN_ARRAYS, as_buffer
from volery.group.frames import Converter
from volery.group.mesh import Mesh
from volery.group.spec import Spec
from volery.group.steps import Step

_COMMUTATIVE: dict[np.ufunc, str] = {
    **dict.fromkeys([np.add, np.multiply], "biufc"),
    **dict.fromkeys([np.maximum, np.minimum, np.fmax, np.fmin], "biuf"),
    **dict.fromkeys([np.bitwise_and, np.bitwise_or, np.bitwise_xor], "biu"),
    **dict.fromkeys([np.logical_and, np.logical_or], "b"),
    np.logaddexp: "f",
}
"""The element-wise functions whose operands may be swapped, and the dtype kinds that they keep."""


class Reduction:
    """One rank's part in one reduction. The constructor agrees on the call with the other ranks."""

    def __init__(self, mesh: Mesh, spec: Spec, call: CallSignature, value: Any) -> None:
        self._mesh = mesh
        self._function = spec.reduce or operator.add
        self._ufunc: Any = np.add if self._function is operator.add else self._function
        self._converter = Converter(spec)
        self._participants = call.participants(mesh.size)
        self._own: list[Any] = []
        if mesh.rank in self._participants:
            _reject_likely_mistakes(spec, value)
            self._own = list(self._converter.split(value))
            call = call._replace(operand=self._describe(spec, value))
        self.route = mesh.agree(call)
        self._children = {channel.peer: channel for channel in self.route.children}
        assert self.route.call.operand
        self._operand = self.route.call.operand
        self._shape = self._operand.shape or []
        self.streams_elements = self._operand.elementwise and math.prod(self._shape) > 0

    def run(self, to_all: bool) -> Any:
        """Return the result on the root, or with `to_all` on every rank. Other ranks get None."""
        if self._operand.elementwise:
            return self._reduce_arrays(to_all)
        (chunks,) = self._mesh.run(self._fold_values())
        result = None if self.route.parent else self._converter.join(chunks)
        if to_all:
            return transfers.broadcast(self._mesh, self.route, self._converter, result)
        return result

    def _describe(self, spec: Spec, value: Any) -> Operand:
        if not isinstance(value, np.ndarray):
            return Operand(chunks=len(self._own))
        elementwise = (
            type(value) in PLAIN_ARRAYS
            and isinstance(self._ufunc, np.ufunc)
            and value.dtype.kind in _COMMUTATIVE.get(self._ufunc, "")
            and value.dtype.isnative
            and spec.codec in (None, "numpy")
            and spec.chunker is None
        )
        return Operand(list(value.shape), str(value.dtype), len(self._own), elementwise)

    def _fold_values(self) -> Step[list[Any]]:
        """Reduce chunk by chunk in rank order. Return the chunks on the root, and [] elsewhere."""
        route, results = self.route, []
        runs = route.tree.runs(route.rank, self._participants)
        for index, run in itertools.product(range(self._operand.chunks), runs):
            total = yield from self._next_operand(run[0], index)
            for source in run[1:]:
                total = self._function(total, (yield from self._next_operand(source, index)))
            if route.parent:
                yield from frames.send([self._converter.whole(total)], [route.parent])
            else:
                results.append(total)
        return results

    def _next_operand(self, source: int, index: int) -> Step[Any]:
        """Return the next operand from `source`. Ours goes through the codec too, as others do."""
        if source == self.route.rank:
            frame = self._converter.whole(self._own[index])
        else:
            (frame,) = yield from frames.receive(self._children[source])
        return self._converter.unpack(frame)

    def _reduce_arrays(self, to_all: bool) -> NDArray[Any] | None:
        """Reduce arrays in a pipeline: results flow down while later pieces still flow up."""
        parent, children = self.route.parent, self.route.children
        if parent and not to_all:
            self._mesh.run(self._fold_arrays([parent]))
            return None
        result = np.empty(self._shape, self._operand.dtype)
        if parent:
            down = _receive_result(parent, as_buffer(result), children)
            self._mesh.run(self._fold_arrays([parent]), down)
        else:
            self._mesh.run(self._fold_arrays(children if to_all else [], result.reshape(-1)))
        return result

    def _fold_arrays(
        self, targets: list[PeerChannel], result: NDArray[Any] | None = None
    ) -> Step[None]:
        """Reduce and send one piece at a time, so that each is sent from the CPU's cache."""
        dtype, size = np.dtype(self._operand.dtype), math.prod(self._shape)
        step = frames.PIECE_BYTES // dtype.itemsize
        partial, arrived = np.empty((2, min(step, size)), dtype)
        sources: dict[int, PeerChannel | NDArray[Any]] = dict(self._children)
        if self._own:
            sources[self.route.rank] = np.ravel(self._own[0])
        in_order = [sources[rank] for rank in sorted(sources)]
        for start in range(0, size, step):
            count = min(step, size - start)
            out = partial[:count] if result is None else result[start : start + count]
            total = None
            for source in in_order:
                if isinstance(source, PeerChannel):
                    piece = out if total is None else arrived[:count]
                    yield from source.fill(as_buffer(piece))
                else:
                    piece = source[start : start + count]
                total = piece if total is None else self._ufunc(total, piece, out=out)
            if result is not None and total is not out:
                out[:] = total
            yield from frames.pipe(None, as_buffer(total), targets)
        yield from frames.flush(targets)


def _reject_likely_mistakes(spec: Spec, value: Any) -> None:
    """Reject a tuple with the default `+`, and an array with the built-in `max` or `min`."""
    if spec.chunker:
        return
    if spec.reduce is None and isinstance(value, tuple):
        message = "+ would join the ranks' tuples: reduce each part by itself, or give `reduce`"
        raise VoleryError("invalid", message)
    for builtin, ufunc in ((max, "np.maximum"), (min, "np.minimum")):
        if spec.reduce is builtin and isinstance(value, np.ndarray) and value.ndim:
            raise VoleryError("invalid", f"{builtin.__name__} cannot compare arrays: use {ufunc}")


def _receive_result(
    parent: PeerChannel, result: memoryview, children: list[PeerChannel]
) -> Step[None]:
    yield from frames.pipe(parent, result, children)
    yield from frames.flush(children)
