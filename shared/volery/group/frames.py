"""Values on the wire, passed along in pieces so that every hop of a route works at once.

A frame is a head, the sizes of its buffers, and their bytes. A whole value is one frame. A value
in chunks is a frame for each, and then an empty one.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from volery.group.channel import Channel
from volery.group.codecs import packing_for
from volery.group.spec import Spec
from volery.group.steps import Step

PIECE_BYTES = 1 << 20

_HEAD = struct.Struct("!?I")


class Frame(NamedTuple):
    buffers: list[memoryview]
    is_last: bool


class Converter:
    """Turns values into frames and back, with a spec's codec and chunker."""

    def __init__(self, spec: Spec) -> None:
        self._packing = packing_for(spec.codec)
        self._chunker = spec.chunker

    def split(self, value: Any) -> Iterable[Any]:
        return self._chunker.split(value) if self._chunker else [value]

    def join(self, chunks: list[Any]) -> Any:
        return self._chunker.join(chunks) if self._chunker else chunks[0]

    def whole(self, value: Any) -> Frame:
        return Frame(self._packing.pack(value), is_last=True)

    def unpack(self, frame: Frame) -> Any:
        return self._packing.unpack(frame.buffers)

    def encode(self, value: Any, is_share: bool = False) -> Iterator[Frame]:
        """Each chunk is encoded only when the one before it is on its way."""
        is_list = is_share and isinstance(value, list | tuple) and not self._packing.takes_lists
        if self._chunker or is_list:
            for chunk in self._chunker.split(value) if self._chunker else value:
                yield Frame(self._packing.pack(chunk), is_last=False)
            yield Frame([], is_last=True)
        else:
            yield self.whole(value)

    def decode(self, frames: Iterable[Frame]) -> Any:
        *chunks, last = frames
        if last.buffers:
            return self.unpack(last)
        values = [self.unpack(chunk) for chunk in chunks]
        return self._chunker.join(values) if self._chunker else values


def send(frames: Iterable[Frame], onward: Sequence[Channel]) -> Step[list[Frame]]:
    """Returns the frames, for a sender that wants the value just as the others will have it."""
    sent = []
    for frame in frames:
        sizes = [len(buffer) for buffer in frame.buffers]
        head = _HEAD.pack(frame.is_last, len(sizes)) + struct.pack(f"!{len(sizes)}Q", *sizes)
        for buffer in (memoryview(head), *frame.buffers):
            yield from pour(None, buffer, onward)
        yield from flush(onward)
        sent.append(frame)
    return sent


def receive(source: Channel, onward: Sequence[Channel] = ()) -> Step[list[Frame]]:
    """Read a value, and pass it on while it arrives."""
    frames: list[Frame] = []
    while not (frames and frames[-1].is_last):
        sizes, is_last = yield from _pass_head(source, onward)
        frames.append(Frame([_allocate(size) for size in sizes], is_last))
        for buffer in frames[-1].buffers:
            yield from pour(source, buffer, onward)
        yield from flush(onward)
    return frames


def relay(source: Channel, target: Channel) -> Step[None]:
    """Pass on a value that is meant for another rank, holding one piece of it at a time."""
    is_last = False
    while not is_last:
        sizes, is_last = yield from _pass_head(source, [target])
        size = sum(sizes)
        piece = _allocate(min(size, PIECE_BYTES))
        for start in range(0, size, PIECE_BYTES):
            yield from pour(source, piece[: size - start], [target])
        yield from target.flush()


def pour(source: Channel | None, buffer: memoryview, onward: Sequence[Channel]) -> Step[None]:
    """Fill a buffer from `source`, if there is one, and write it to all of `onward`."""
    for start in range(0, len(buffer), PIECE_BYTES):
        piece = buffer[start : start + PIECE_BYTES]
        if source:
            yield from source.fill(piece)
        for channel in onward:
            yield from channel.write(piece)


def flush(channels: Sequence[Channel]) -> Step[None]:
    for channel in channels:
        yield from channel.flush()


def _pass_head(source: Channel, onward: Sequence[Channel]) -> Step[tuple[Sequence[int], bool]]:
    head = yield from source.read(_HEAD.size)
    is_last, count = _HEAD.unpack(head)
    sizes = yield from source.read(8 * count)
    for channel in onward:
        yield from channel.write(head + sizes)
    return struct.unpack(f"!{count}Q", sizes), is_last


def _allocate(size: int) -> memoryview:
    """Unlike a bytearray, this is not cleared first, and numpy asks for huge pages."""
    return np.empty(size, np.uint8).data
