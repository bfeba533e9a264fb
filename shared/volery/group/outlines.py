"""The default codec: an outline of the value in JSON, followed by its arrays and bytes as they are.

A value comes back with the types that it had, or is refused. Decoding imports nothing, and makes
only the types named here and pydantic models that the receiver has already defined.
"""

import ast
import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray
from pydantic import BaseModel

from volery.errors import VoleryError

PLAIN_ARRAYS = (np.ndarray, np.memmap)
"""Other subclasses, such as masked arrays, hold more than their elements."""

_LONGEST_DECIMAL_BITS = 2000  # Python refuses to print or read much longer numbers.
_SCALARS = {type(None), bool, int, float, str}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {"dict": dict, "Counter": collections.Counter}


def pack(value: Any) -> list[memoryview]:
    buffers: list[memoryview] = []
    outline = json.dumps(_outline(value, buffers))
    return [memoryview(outline.encode()), *buffers]


def unpack(buffers: list[memoryview]) -> Any:
    outline = json.loads(str(buffers[0], "ascii"))
    return _restore(outline, iter(buffers[1:]), functools.cache(_find_model))


def as_buffer(data: Any) -> memoryview:
    """The bytes of an array or of anything bytes-like, copied only if they are not contiguous."""
    if isinstance(data, np.ndarray):
        return np.ravel(data).view(np.uint8).data
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _outline(value: Any, buffers: list[memoryview]) -> Any:
    """A scalar as it is, and anything else as a list that starts with its kind."""
    kind = type(value)
    if kind in _SCALARS:
        return ["int", hex(value)] if _is_huge(value) else value
    if kind in _COLLECTIONS.values():
        if _SCALARS.issuperset(map(type, value)) and not any(map(_is_huge, value)):
            return ["scalars", kind.__name__, list(value)]
        return ["collection", kind.__name__, [_outline(item, buffers) for item in value]]
    if kind in _MAPPINGS.values():
        keys, values = _outline(list(value), buffers), _outline(list(value.values()), buffers)
        return ["mapping", kind.__name__, keys, values]
    if kind in (bytes, bytearray):
        buffers.append(memoryview(value))
        return [kind.__name__]
    if kind is range:
        return ["range", _outline([value.start, value.stop, value.step], buffers)]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if isinstance(value, BaseModel):
        return _outline_model(value, buffers)
    if isinstance(value, np.generic):
        return ["element", _outline(np.asarray(value), buffers)]
    if kind in PLAIN_ARRAYS:
        return _outline_array(value, buffers)
    raise _refusal(f"a {kind.__name__}")


def _outline_array(array: NDArray[Any], buffers: list[memoryview]) -> Any:
    if not array.dtype.hasobject:
        with contextlib.suppress(ValueError):  # Fields that overlap or are out of order.
            dtype, order = repr(dtype_to_descr(array.dtype)), "F" if array.flags.fnc else "C"
            buffers.append(as_buffer(array.T if order == "F" else array))
            return ["array", dtype, array.shape, order]
    raise _refusal(f"an array of {array.dtype}")


def _outline_model(model: BaseModel, buffers: list[memoryview]) -> Any:
    """Field by field if we know their types. If not, as its JSON, provided that loses nothing."""
    name, count = _full_name(type(model)), len(buffers)
    with contextlib.suppress(VoleryError):
        return ["model", name, _outline(model.__getstate__(), buffers)]
    del buffers[count:]
    with contextlib.suppress(ValueError):
        text = model.model_dump_json(by_alias=True, round_trip=True)
        if model.model_validate_json(text) == model:
            return ["json model", name, text]
    raise _refusal(f"a {type(model).__name__} that its own JSON does not give back")


def _is_huge(value: Any) -> bool:
    return type(value) is int and value.bit_length() > _LONGEST_DECIMAL_BITS


def _refusal(what: str) -> VoleryError:
    return VoleryError("invalid", f"cannot send {what}: give a codec, such as codec='pickle'")


def _restore(
    outline: Any, buffers: Iterator[memoryview], find_model: Callable[[str], type[BaseModel]]
) -> Any:
    def inner(part: Any) -> Any:
        return _restore(part, buffers, find_model)

    match outline:
        case ["scalars", kind, items]:
            return _COLLECTIONS[kind](items)
        case ["collection", kind, items]:
            return _COLLECTIONS[kind](map(inner, items))
        case ["mapping", kind, keys, values]:
            return _MAPPINGS[kind](dict(zip(inner(keys), inner(values), strict=True)))
        case ["bytes"]:
            return bytes(next(buffers))
        case ["bytearray"]:
            return bytearray(next(buffers))
        case ["int", digits]:
            return int(digits, 16)
        case ["range", bounds]:
            return range(*inner(bounds))
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["model", name, state]:
            model = object.__new__(find_model(name))
            model.__setstate__(inner(state))
            return model
        case ["json model", name, text]:
            return find_model(name).model_validate_json(text)
        case ["element", array]:
            return inner(array)[()]
        case ["array", dtype, shape, order]:
            return np.ndarray(shape, _read_dtype(dtype), next(buffers), order=order)
    return outline


@functools.lru_cache(maxsize=64)
def _read_dtype(text: str) -> np.dtype[Any]:
    return descr_to_dtype(ast.literal_eval(text))


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _find_model(name: str) -> type[BaseModel]:
    models = [BaseModel]
    for model in models:
        if _full_name(model) == name:
            return model
        models += reversed(model.__subclasses__())  # The latest definition of a name comes first.
    raise VoleryError("invalid", f"received a {name}, which this rank has not imported")
