"""Converts values to buffers and back, with the codec that a `Spec` names.

The default codec sends the value's structure as JSON, followed by its arrays and bytes uncopied. A
value keeps its types, or is rejected. Decoding imports nothing: it creates only the types named
here, and pydantic models that the receiver has already defined.
"""

import ast
import collections
import contextlib
import functools
import json
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray
from pydantic import BaseModel

from volery.errors import VoleryError

PLAIN_ARRAYS = (np.ndarray, np.memmap)
"""The array types that can be sent. Other subclasses, such as masked arrays, have extra state."""

_MAX_DECIMAL_BITS = 2000  # Python refuses to print or read much longer numbers.
_SCALARS = {type(None), bool, int, float, str}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {"dict": dict, "Counter": collections.Counter}


@runtime_checkable
class Codec(Protocol):
    """A user's own encoding of values."""

    def encode(self, value: Any, /) -> bytes | bytearray | memoryview: ...

    def decode(self, data: bytes, /) -> Any: ...


CodecChoice = Literal["numpy", "bytes", "json", "pickle"] | type[BaseModel] | Codec


class Packing(NamedTuple):
    """The internal form of a codec. It packs a value as several buffers, to avoid copies."""

    pack: Callable[[Any], list[memoryview]]
    unpack: Callable[[list[memoryview]], Any]
    takes_lists: bool = False
    """Whether a list can be packed whole. If not, `scatter` packs it element by element."""


def packing_for(codec: CodecChoice | None) -> Packing:
    if codec is None:
        return _DEFAULT
    if isinstance(codec, str):
        if codec in _NAMED:
            return _NAMED[codec]
    elif isinstance(codec, type):
        if issubclass(codec, BaseModel):
            return _for_type(codec)
    elif isinstance(codec, Codec):
        return _in_one_buffer(codec.encode, codec.decode)
    choices = f"{', '.join(_NAMED)}, a pydantic model, or an object with encode and decode"
    raise VoleryError("invalid", f"codec: expected {choices}, not {codec!r}")


def _in_one_buffer(encode: Callable[[Any], Any], decode: Callable[[bytes], Any]) -> Packing:
    return Packing(
        lambda value: [as_buffer(encode(value))],
        lambda buffers: decode(bytes(buffers[0])),
    )


def _for_type(kind: type) -> Packing:
    def pack(value: Any) -> list[memoryview]:
        if not isinstance(value, kind):
            message = f"the codec takes {kind.__name__}, not {type(value).__name__}"
            raise VoleryError("invalid", message)
        return _pack_typed(value)

    return Packing(pack, _unpack_typed)


def _pickle(value: Any) -> list[memoryview]:
    out_of_band: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, protocol=5, buffer_callback=out_of_band.append)
    return [memoryview(body), *(buffer.raw() for buffer in out_of_band)]


def _pack_typed(value: Any) -> list[memoryview]:
    buffers: list[memoryview] = []
    structure = json.dumps(_encode(value, buffers))
    return [memoryview(structure.encode()), *buffers]


def _unpack_typed(buffers: list[memoryview]) -> Any:
    structure = json.loads(str(buffers[0], "ascii"))
    return _decode(structure, iter(buffers[1:]), functools.cache(_find_model))


def as_buffer(data: Any) -> memoryview:
    """Return the bytes of an array or bytes-like object, copied only if not contiguous."""
    if isinstance(data, np.ndarray):
        return np.ravel(data).view(np.uint8).data
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _encode(value: Any, buffers: list[memoryview]) -> Any:
    """Return a value's structure for JSON, and append its arrays and bytes to `buffers`."""
    kind = type(value)
    if kind in _SCALARS:
        return ["int", hex(value)] if _is_huge(value) else value
    if kind in _COLLECTIONS.values():
        if _SCALARS.issuperset(map(type, value)) and not any(map(_is_huge, value)):
            return ["scalars", kind.__name__, list(value)]
        return ["collection", kind.__name__, [_encode(item, buffers) for item in value]]
    if kind in _MAPPINGS.values():
        keys, values = _encode(list(value), buffers), _encode(list(value.values()), buffers)
        return ["mapping", kind.__name__, keys, values]
    if kind in (bytes, bytearray):
        buffers.append(memoryview(value))
        return [kind.__name__]
    if kind is range:
        return ["range", _encode([value.start, value.stop, value.step], buffers)]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if isinstance(value, BaseModel):
        return _encode_model(value, buffers)
    if isinstance(value, np.generic):
        return ["element", _encode(np.asarray(value), buffers)]
    if kind in PLAIN_ARRAYS:
        return _encode_array(value, buffers)
    raise _cannot_send(f"a {kind.__name__}")


def _encode_array(array: NDArray[Any], buffers: list[memoryview]) -> Any:
    if not array.dtype.hasobject:
        with contextlib.suppress(ValueError):  # numpy rejects overlapping or unordered fields.
            dtype, order = repr(dtype_to_descr(array.dtype)), "F" if array.flags.fnc else "C"
            buffers.append(as_buffer(array.T if order == "F" else array))
            return ["array", dtype, array.shape, order]
    raise _cannot_send(f"an array of {array.dtype}")


def _encode_model(model: BaseModel, buffers: list[memoryview]) -> Any:
    """Encode a model field by field if possible, or else as its own JSON if that loses nothing."""
    name, count = _full_name(type(model)), len(buffers)
    with contextlib.suppress(VoleryError):
        return ["model", name, _encode(model.__getstate__(), buffers)]
    del buffers[count:]
    with contextlib.suppress(ValueError):
        text = model.model_dump_json(by_alias=True, round_trip=True)
        if model.model_validate_json(text) == model:
            return ["json model", name, text]
    raise _cannot_send(f"a {type(model).__name__} that its own JSON does not give back")


def _is_huge(value: Any) -> bool:
    return type(value) is int and value.bit_length() > _MAX_DECIMAL_BITS


def _cannot_send(what: str) -> VoleryError:
    return VoleryError("invalid", f"cannot send {what}: give a codec, such as codec='pickle'")


def _decode(
    structure: Any, buffers: Iterator[memoryview], find_model: Callable[[str], type[BaseModel]]
) -> Any:
    def inner(part: Any) -> Any:
        return _decode(part, buffers, find_model)

    match structure:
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
    return structure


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


_DEFAULT = Packing(_pack_typed, _unpack_typed, takes_lists=True)
_JSON = _in_one_buffer(lambda value: json.dumps(value).encode(), json.loads)
_NAMED: dict[str, Packing] = {
    "numpy": _for_type(np.ndarray),
    "bytes": _for_type(bytes),
    "json": _JSON._replace(takes_lists=True),
    "pickle": Packing(_pickle, lambda b: pickle.loads(b[0], buffers=b[1:]), takes_lists=True),
}
