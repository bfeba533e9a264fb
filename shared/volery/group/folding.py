"""Reductions. The order of the operands depends on the route alone, never on who is first."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volery.errors import VoleryError
from volery.group import flows, frames
from volery.group.calls import Call, Operand
from volery.group.channel import Channel
from volery.group.frames import Converter
from volery.group.mesh import Mesh
from volery.group.outlines import PLAIN_ARRAYS, as_buffer
from volery.group.spec import Spec
from volery.group.steps import Step

_NUMBERS, _REALS, _BITS = "biufc", "biuf", "biu"
_COMMUTATIVE: dict[np.ufunc, str] = {
    np.add: _NUMBERS,
    np.multiply: _NUMBERS,
    np.maximum: _REALS,
    np.minimum: _REALS,
    np.fmax: _REALS,
    np.fmin: _REALS,
    np.logaddexp: "f",
    np.bitwise_and: _BITS,
    np.bitwise_or: _BITS,
    np.bitwise_xor: _BITS,
    np.logical_and: "b",
    np.logical_or: "b",
}
"""Functions that work element by element in any order, with the kinds of dtype that they keep."""


class Reduction:
    """One rank's part in one reduction. Making it agrees on the call with the others."""

    def __init__(self, mesh: Mesh, spec: Spec, call: Call, value: Any) -> None:
        self._mesh = mesh
        self._function = spec.reduce or operator.add
        self._ufunc: Any = np.add if self._function is operator.add else self._function
        self._converter = Converter(spec)
        self._takers = call.takers(mesh.size)
        self._own: list[Any] = []
        if mesh.rank in self._takers:
            _refuse_surprises(spec, value)
            self._own = list(self._converter.split(value))
            call = call._replace(operand=self._describe(spec, value))
        call, self.route = mesh.agree(call)
        assert call.operand
        self._operand = call.operand
        self._shape = call.operand.shape or []
        self.streams_elements = call.operand.elementwise and math.prod(self._shape) > 0

    def run(self, to_all: bool) -> Any:
        """The result, on the root or on every rank."""
        if self._operand.elementwise:
            return self._reduce_arrays(to_all)
        (chunks,) = self._mesh.run(self._fold_values())
        result = None if self.route.above else self._converter.join(chunks)
        if to_all:
            return flows.broadcast(self._mesh, self.route, self._converter, result)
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
        """Chunk by chunk, and in the order of the ranks. Only the root is left with anything."""
        route, results = self.route, []
        runs = route.tree.runs(route.rank, self._takers)
        for index, run in itertools.product(range(self._operand.chunks), runs):
            total = yield from self._take(run[0], index)
            for source in run[1:]:
                total = self._function(total, (yield from self._take(source, index)))
            if route.above:
                yield from frames.send([self._converter.whole(total)], [route.above])
            else:
                results.append(total)
        return results

    def _take(self, source: int, index: int) -> Step[Any]:
        """Our own chunk meets the codec too, so that the route does not show in the result."""
        if source == self.route.rank:
            frame = self._converter.whole(self._own[index])
        else:
            (frame,) = yield from frames.receive(self._mesh.channel_to(source))
        return self._converter.unpack(frame)

    def _reduce_arrays(self, to_all: bool) -> NDArray[Any] | None:
        """Finished pieces come down from the root while later ones are still on their way up."""
        parent, children = self.route.above, self.route.below
        if parent and not to_all:
            self._mesh.run(self._fold_arrays([parent]))
            return None
        result = np.empty(self._shape, self._operand.dtype)
        if parent:
            down = _come_down(parent, as_buffer(result), children)
            self._mesh.run(self._fold_arrays([parent]), down)
        else:
            self._mesh.run(self._fold_arrays(children if to_all else [], result.reshape(-1)))
        return result

    def _fold_arrays(self, onward: list[Channel], result: NDArray[Any] | None = None) -> Step[None]:
        """Piece by piece, so that each is still in the processor's cache when it is sent on."""
        dtype, size = np.dtype(self._operand.dtype), math.prod(self._shape)
        step = frames.PIECE_BYTES // dtype.itemsize
        carried, arrived = np.empty((2, min(step, size)), dtype)
        sources: dict[int, Channel | NDArray[Any]] = {c.peer: c for c in self.route.below}
        if self._own:
            sources[self.route.rank] = np.ravel(self._own[0])
        in_order = [sources[rank] for rank in sorted(sources)]
        for start in range(0, size, step):
            count = min(step, size - start)
            out = carried[:count] if result is None else result[start : start + count]
            total = None
            for source in in_order:
                if isinstance(source, Channel):
                    piece = out if total is None else arrived[:count]
                    yield from source.fill(as_buffer(piece))
                else:
                    piece = source[start : start + count]
                total = piece if total is None else self._ufunc(total, piece, out=out)
            if result is not None and total is not out:
                out[:] = total
            yield from frames.pour(None, as_buffer(total), onward)
        yield from frames.flush(onward)


def _refuse_surprises(spec: Spec, value: Any) -> None:
    if spec.chunker:
        return
    if spec.reduce is None and isinstance(value, tuple):
        message = "+ would join the ranks' tuples: reduce each part by itself, or give `reduce`"
        raise VoleryError("invalid", message)
    for builtin, ufunc in ((max, "np.maximum"), (min, "np.minimum")):
        if spec.reduce is builtin and isinstance(value, np.ndarray) and value.ndim:
            raise VoleryError("invalid", f"{builtin.__name__} cannot compare arrays: use {ufunc}")


def _come_down(parent: Channel, result: memoryview, children: list[Channel]) -> Step[None]:
    yield from frames.pour(parent, result, children)
    yield from frames.flush(children)
