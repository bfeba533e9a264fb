"""Values to bytes and back, in the ways that a spec can name."""

import json
import pickle
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from pydantic import BaseModel

from volery.errors import VoleryError
from volery.group import outlines


@runtime_checkable
class Codec(Protocol):
    """A user's own way to send a value."""

    def encode(self, value: Any, /) -> bytes | bytearray | memoryview: ...

    def decode(self, data: bytes, /) -> Any: ...


CodecChoice = Literal["numpy", "bytes", "json", "pickle"] | type[BaseModel] | Codec


class Packing(NamedTuple):
    """A codec as the group uses it. A value is several buffers, so that arrays need no copy."""

    pack: Callable[[Any], list[memoryview]]
    unpack: Callable[[list[memoryview]], Any]
    takes_lists: bool = False
    """If not, a list is scattered element by element."""


def packing_for(codec: CodecChoice | None) -> Packing:
    if codec is None:
        return _BY_TYPE
    if isinstance(codec, str):
        if codec in _NAMED:
            return _NAMED[codec]
    elif isinstance(codec, type):
        if issubclass(codec, BaseModel):
            return _only(codec)
    elif isinstance(codec, Codec):
        return _in_one_buffer(codec.encode, codec.decode)
    choices = f"{', '.join(_NAMED)}, a pydantic model, or an object with encode and decode"
    raise VoleryError("invalid", f"codec: expected {choices}, not {codec!r}")


def _in_one_buffer(encode: Callable[[Any], Any], decode: Callable[[bytes], Any]) -> Packing:
    return Packing(
        lambda value: [outlines.as_buffer(encode(value))],
        lambda buffers: decode(bytes(buffers[0])),
    )


def _only(kind: type) -> Packing:
    def pack(value: Any) -> list[memoryview]:
        if not isinstance(value, kind):
            message = f"the codec takes {kind.__name__}, not {type(value).__name__}"
            raise VoleryError("invalid", message)
        return outlines.pack(value)

    return Packing(pack, outlines.unpack)


def _pickle(value: Any) -> list[memoryview]:
    apart: list[pickle.PickleBuffer] = []
    body = pickle.dumps(value, protocol=5, buffer_callback=apart.append)
    return [memoryview(body), *(buffer.raw() for buffer in apart)]


_BY_TYPE = Packing(outlines.pack, outlines.unpack, takes_lists=True)
_JSON = _in_one_buffer(lambda value: json.dumps(value).encode(), json.loads)
_NAMED: dict[str, Packing] = {
    "numpy": _only(np.ndarray),
    "bytes": _only(bytes),
    "json": _JSON._replace(takes_lists=True),
    "pickle": Packing(_pickle, lambda b: pickle.loads(b[0], buffers=b[1:]), takes_lists=True),
}
