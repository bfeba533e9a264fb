"""Moves one chunk: straight to or from the object store where that works, or else on the bus.

The store relays what comes on the bus, so a machine that reaches only the bus can do everything.
"""

import asyncio
import random
import time
from collections.abc import Callable

from volery import limits
from volery.errors import VoleryError
from volery.files import direct
from volery.files.blobs import digest_of, off_loop
from volery.files.link import StoreLink
from volery.files.listing import damaged
from volery.messages import verbs
from volery.messages.files import AboutChunk, AskRoute, BlobKind, Get, Put, PutDone, SignPut

OnBytes = Callable[[int], None]

_DIRECT_TRIES = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0


async def chunk_bytes_for(store: StoreLink, size: int) -> int:
    """Return the size of chunks for a blob of `size` bytes. Raise if it could never be stored."""
    store.bucket.at_store = store.channel.outages[store.subject_of(verbs.ROUTE.name)]
    route = await store.ask(verbs.ROUTE, store.request(AskRoute, size=size))
    is_direct = route.probe and await store.bucket.probe(route.probe)
    return limits.OBJECT_BYTES if is_direct else limits.CHUNK_BYTES


async def reaches_bucket(store: StoreLink) -> bool:
    if not store.bucket.is_known:
        await chunk_bytes_for(store, 0)
    return store.bucket.works


async def send(
    store: StoreLink, digest: str, data: bytes, has_bucket: bool, on_bytes: OnBytes
) -> None:
    fits_the_bus = len(data) <= limits.CHUNK_BYTES
    is_direct = not fits_the_bus or (has_bucket and await reaches_bucket(store))
    if is_direct and await _send_directly(store, digest, data, must_succeed=not fits_the_bus):
        on_bytes(len(data))
        return
    head = store.request(Put, digest=digest)
    on_moved = _counting(on_bytes, len(head) + 1)
    await store.ask(verbs.PUT, b"\n".join((head, data)), is_chunk=True, on_moved=on_moved)


async def _send_directly(store: StoreLink, digest: str, data: bytes, must_succeed: bool) -> bool:
    # Not every object store checks the hash that is signed into the address.
    if await off_loop(digest_of, data) != digest:
        raise changed_error()
    sign, tries = store.request(SignPut, digest=digest, size=len(data)), 0
    give_up_at = time.monotonic() + store.retry_for_s
    while (address := await store.ask(verbs.SIGN_PUT, sign)).url:
        try:
            await direct.request("PUT", address.url, address.headers, data)
        except direct.BucketError as error:
            if (tries := tries + 1) >= _DIRECT_TRIES:
                store.bucket.on_failure(error)
                if not must_succeed:
                    return False
                if time.monotonic() > give_up_at:
                    raise VoleryError(error.code, error.message) from None
            await _pause(tries)
        else:
            done = store.request(PutDone, digest=digest, receipt=address.receipt)
            await store.ask(verbs.PUT_DONE, done)
            break
    return True


async def fetch(
    store: StoreLink,
    blob: tuple[BlobKind, str],
    number: int,
    chunk: tuple[str, int],
    has_bucket: bool,
    on_bytes: OnBytes,
) -> bytes:
    """Return a chunk of the blob, checked against its digest."""
    (digest, size), named = chunk, {"kind": blob[0], "name": blob[1], "number": number}
    if has_bucket and await reaches_bucket(store):
        sign = store.request(AboutChunk, **named)
        if data := await _fetch_directly(store, sign, digest):
            on_bytes(size)
            return data
    pieces = []
    for offset in range(0, size, limits.CHUNK_BYTES):
        reply = await store.exchange(
            verbs.GET,
            store.request(Get, **named, offset=offset),
            reply_bytes=min(size - offset, limits.CHUNK_BYTES) + 1,
            is_chunk=True,
            on_moved=_counting(on_bytes, 1),
        )
        pieces.append(reply[1:])
    if digest_of(data := b"".join(pieces)) != digest:
        raise damaged("a chunk does not match its hash")
    return data


async def _fetch_directly(store: StoreLink, sign: bytes, digest: str) -> bytes | None:
    """Return None to leave the chunk to the store, which can tell an outage from a lost object."""
    for tries in range(1, _DIRECT_TRIES + 1):
        if not (address := await store.ask(verbs.SIGN_GET, sign)).url:
            return None
        try:
            data = await direct.request("GET", address.url, address.headers)
        except direct.BucketError as error:
            if tries == _DIRECT_TRIES:
                store.bucket.on_failure(error)
            await _pause(tries)
        else:
            return data if await off_loop(digest_of, data) == digest else None
    return None


def changed_error() -> VoleryError:
    cause = "a chunk does not match its hash: a file changed while it was being sent"
    return VoleryError("conflict", cause)


async def _pause(tries: int) -> None:
    """Back off, as S3 asks of a client that it has told to slow down."""
    pause_s = min(_FIRST_PAUSE_S * 2 ** min(tries - 1, 10), _LONGEST_PAUSE_S)
    await asyncio.sleep(random.uniform(0.5, 1) * pause_s)


def _counting(on_bytes: OnBytes, head_bytes: int) -> OnBytes:
    """Return a callback for `Call.on_moved` that passes on how many more of a chunk's arrived."""
    counted = head_bytes

    def on_moved(arrived: int) -> None:
        nonlocal counted
        if (count := arrived - counted) > 0:
            counted = arrived
            on_bytes(count)

    return on_moved
