"""Sends values as frames, forwarding them in pieces so that all hops of a route work at once.

A frame is a header, the sizes of its buffers, and their bytes. An unchunked value is one frame. A
chunked value is one frame for each chunk, followed by an empty frame.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from volery.group.channel import PeerChannel
from volery.group.codecs import packing_for
from volery.group.spec import Spec
from volery.group.steps import Step

PIECE_BYTES = 1 << 20

_HEADER = struct.Struct("!?I")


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
        """Yield a value's frames lazily, so that each chunk is encoded just before it is sent."""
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


def send(frames: Iterable[Frame], targets: Sequence[PeerChannel]) -> Step[list[Frame]]:
    """Send the frames on all of `targets`. Return them, so the sender can decode the same value."""
    sent = []
    for frame in frames:
        sizes = [len(buffer) for buffer in frame.buffers]
        header = _HEADER.pack(frame.is_last, len(sizes)) + struct.pack(f"!{len(sizes)}Q", *sizes)
        for buffer in (memoryview(header), *frame.buffers):
            yield from pipe(None, buffer, targets)
        yield from flush(targets)
        sent.append(frame)
    return sent


def receive(source: PeerChannel, targets: Sequence[PeerChannel] = ()) -> Step[list[Frame]]:
    """Read and return one value's frames, forwarding them to `targets` as they arrive."""
    frames: list[Frame] = []
    while not (frames and frames[-1].is_last):
        sizes, is_last = yield from _forward_header(source, targets)
        frames.append(Frame([_allocate(size) for size in sizes], is_last))
        for buffer in frames[-1].buffers:
            yield from pipe(source, buffer, targets)
        yield from flush(targets)
    return frames


def relay(source: PeerChannel, target: PeerChannel) -> Step[None]:
    """Forward one value from `source` to `target`, holding only one piece of it in memory."""
    is_last = False
    while not is_last:
        sizes, is_last = yield from _forward_header(source, [target])
        size = sum(sizes)
        piece = _allocate(min(size, PIECE_BYTES))
        for start in range(0, size, PIECE_BYTES):
            yield from pipe(source, piece[: size - start], [target])
        yield from target.flush()


def pipe(
    source: PeerChannel | None, buffer: memoryview, targets: Sequence[PeerChannel]
) -> Step[None]:
    """Fill `buffer` from `source`, if there is one, and write it to all of `targets`, in pieces."""
    for start in range(0, len(buffer), PIECE_BYTES):
        piece = buffer[start : start + PIECE_BYTES]
        if source:
            yield from source.fill(piece)
        for channel in targets:
            yield from channel.write(piece)


def flush(channels: Sequence[PeerChannel]) -> Step[None]:
    for channel in channels:
        yield from channel.flush()


def _forward_header(
    source: PeerChannel, targets: Sequence[PeerChannel]
) -> Step[tuple[Sequence[int], bool]]:
    header = yield from source.read(_HEADER.size)
    is_last, count = _HEADER.unpack(header)
    sizes = yield from source.read(8 * count)
    for channel in targets:
        yield from channel.write(header + sizes)
    return struct.unpack(f"!{count}Q", sizes), is_last


def _allocate(size: int) -> memoryview:
    """Allocate with numpy, which unlike `bytearray` does not zero memory, and uses huge pages."""
    return np.empty(size, np.uint8).data
