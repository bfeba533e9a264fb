"""Defines and validates the settings of a collective operation."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypedDict, get_args, runtime_checkable

import numpy as np

from volery.errors import VoleryError
from volery.group.codecs import CodecChoice, packing_for

Routing = Literal["tree", "flat"]
Reduce = Callable[[Any, Any], Any]

_AGGREGATES: dict[str, tuple[object, ...]] = {
    "np.add": (sum, math.fsum, np.sum, np.nansum, np.mean, np.nanmean, np.average),
    "np.multiply": (math.prod, np.prod, np.nanprod),
    "np.maximum": (np.max, np.amax, np.nanmax),
    "np.minimum": (np.min, np.amin, np.nanmin),
    "np.logical_or": (any, np.any),
    "np.logical_and": (all, np.all),
}
"""Wrong choices for `reduce`, by the right one. They take a second value as a start or an axis."""


@runtime_checkable
class Chunker(Protocol):
    """Cuts a value into chunks, which are encoded, sent and reduced one after the other."""

    def split(self, value: Any, /) -> Iterable[Any]: ...

    def join(self, chunks: list[Any], /) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """An operation's settings. `a | b` merges two specs, and raises if their values conflict."""

    root: int | None = None
    """The sender of a scatter or broadcast, the receiver of a gather or reduce. By default 0."""
    root_takes_part: bool | None = None
    """If False, the root gets no share and contributes no value."""
    routing: Routing | None = None
    codec: CodecChoice | None = None
    reduce: Reduce | None = None
    """An associative function that combines two values into one. The default is `+`."""
    chunker: Chunker | None = None

    def __post_init__(self) -> None:
        if self.root is not None and (not isinstance(self.root, numbers.Integral) or self.root < 0):
            raise VoleryError("invalid", f"root: expected a rank's number, not {self.root!r}")
        if self.root_takes_part not in (None, True, False):
            raise VoleryError("invalid", "root_takes_part: expected True or False")
        if self.routing not in (None, *get_args(Routing)):
            raise VoleryError("invalid", f"routing: expected tree or flat, not {self.routing!r}")
        if self.reduce is not None and not callable(self.reduce):
            raise VoleryError("invalid", "reduce: expected a function of two values, such as max")
        for ufunc, functions in _AGGREGATES.items():
            if self.reduce and any(self.reduce is function for function in functions):
                message = f"reduce: expected a function of two values, such as {ufunc}"
                raise VoleryError("invalid", f"{message}, not one of a whole collection")
        if self.chunker is not None and not _is_chunker(self.chunker):
            raise VoleryError("invalid", "chunker: expected an object with split and join")
        packing_for(self.codec)

    def __or__(self, other: "Spec") -> "Spec":
        if not isinstance(other, Spec):
            return NotImplemented
        merged = dict(vars(self))
        for name, theirs in vars(other).items():
            if merged[name] is None:
                merged[name] = theirs
            elif theirs is not None and theirs != merged[name]:
                message = f"{name} is set twice: to {merged[name]!r} and to {theirs!r}"
                raise VoleryError("conflict", message)
        return Spec(**merged)


def _is_chunker(chunker: object) -> bool:
    """Return whether this is a real chunker. Classes and strings also have `split` and `join`."""
    return isinstance(chunker, Chunker) and not isinstance(chunker, type | str | bytes)


class SpecFields(TypedDict, total=False):
    """The fields of `Spec`, as the keyword arguments of an operation."""

    root: int
    root_takes_part: bool
    routing: Routing
    codec: CodecChoice
    reduce: Reduce
    chunker: Chunker
