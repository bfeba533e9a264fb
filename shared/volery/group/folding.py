"""Reductions. The order of the operands depends on the route alone, never on who is first."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volery.group import flows, frames
from volery.group.calls import Operand
from volery.group.channel import Channel
from volery.group.frames import Converter
from volery.group.mesh import Mesh, Route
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
    """One rank's part in one reduction."""

    def __init__(self, spec: Spec, value: Any, takes_part: bool) -> None:
        self._function = spec.reduce or operator.add
        self._ufunc: Any = np.add if self._function is operator.add else self._function
        self._converter = Converter(spec)
        self._own = list(self._converter.split(value)) if takes_part else []
        self.operand = self._describe(spec, value) if takes_part else None

    def run(
        self, mesh: Mesh, route: Route, operand: Operand, takers: Sequence[int], to_all: bool
    ) -> Any:
        """The result, on the root or on every rank."""
        if operand.elementwise:
            return self._reduce_arrays(mesh, route, operand, to_all)
        (chunks,) = mesh.run(self._fold_values(route, operand, takers))
        result = None if route.above else self._converter.join(chunks)
        return flows.broadcast(mesh, route, self._converter, result) if to_all else result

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

    def _fold_values(
        self, route: Route, operand: Operand, takers: Sequence[int]
    ) -> Step[list[Any]]:
        """Chunk by chunk, and in the order of the ranks. Only the root is left with anything."""
        converter, children = self._converter, {child.peer: child for child in route.below}
        runs = route.tree.runs(route.rank, takers)
        results = []
        for index in range(operand.chunks):
            for run in runs:
                total = None
                for place, source in enumerate(run):
                    if source == route.rank:
                        frame = converter.whole(self._own[index])
                    else:
                        (frame,) = yield from frames.receive(children[source])
                    value = converter.unpack(frame)
                    total = self._function(total, value) if place else value
                if route.above:
                    yield from frames.send([converter.whole(total)], [route.above])
                else:
                    results.append(total)
        return results

    def _reduce_arrays(
        self, mesh: Mesh, route: Route, operand: Operand, to_all: bool
    ) -> NDArray[Any] | None:
        """Finished pieces come down from the root while later ones are still on their way up."""
        assert operand.shape is not None
        if not route.above:
            result = np.empty(operand.shape, operand.dtype)
            onward = route.below if to_all else []
            mesh.run(self._fold_arrays(route, operand, onward, result.reshape(-1)))
            return result
        up = self._fold_arrays(route, operand, [route.above], None)
        if not to_all:
            mesh.run(up)
            return None
        result = np.empty(operand.shape, operand.dtype)
        mesh.run(up, _come_down(route.above, as_buffer(result), route.below))
        return result

    def _fold_arrays(
        self, route: Route, operand: Operand, onward: list[Channel], result: NDArray[Any] | None
    ) -> Step[None]:
        """Piece by piece, so that each is still in the processor's cache when it is sent on."""
        assert operand.shape is not None
        dtype, size = np.dtype(operand.dtype), math.prod(operand.shape)
        step = frames.PIECE_BYTES // dtype.itemsize
        carried, arrived = np.empty((2, min(step, size)), dtype)
        sources: dict[int, Channel | NDArray[Any]] = {child.peer: child for child in route.below}
        if self._own:
            sources[route.rank] = np.ravel(self._own[0])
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


def _come_down(parent: Channel, result: memoryview, children: list[Channel]) -> Step[None]:
    yield from frames.pour(parent, result, children)
    yield from frames.flush(children)
