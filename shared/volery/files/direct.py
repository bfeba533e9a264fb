"""Makes HTTP requests to an object store's signed addresses, and finds out if that works from here.

An address is a credential while it lasts, so no message shows more of it than its host.
"""

import asyncio
import functools
import io
import math
import os
import re
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from volery import limits
from volery.errors import VoleryError
from volery.files.detached import detached
from volery.files.heap import share_one_heap
from volery.transport.retries import Outage

if TYPE_CHECKING:
    import urllib3

PROBE_BYTES = 128 * limits.KIB
_PROBE_S = 2.5
"""A link that needs longer for the probe is left to the bus, whose pacing protects heartbeats."""
_RETRY_AFTER_S = 30.0
_SILENCE_S = 15.0
_CONNECTIONS = 8
_BLOCK_BYTES = 256 * limits.KIB
_ERROR_CODE = re.compile(rb"<Code>(\w{1,64})</Code>")


class BucketError(VoleryError):
    """A request to a signed address has failed. Another try with a new address may succeed."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__("unavailable", f"the object store at {urlsplit(url).netloc} {cause}")


def is_about_bucket(error: VoleryError) -> bool:
    return error.message.startswith("the object store")


class Reachability:
    """Remembers whether the object store can be used from this machine."""

    def __init__(self) -> None:
        self.works = False
        self.at_store = Outage()
        """How the store service's latest answer about the object store went."""
        self._trouble = ""
        self._failed_at = -math.inf
        self._probing = asyncio.Lock()

    @property
    def trouble(self) -> str:
        """Why the object store could not be used, until a chunk gets through by any way."""
        error = self.at_store.error
        return error.message if error and is_about_bucket(error) else self._trouble

    @property
    def is_known(self) -> bool:
        return self.works or time.monotonic() - self._failed_at < _RETRY_AFTER_S

    def on_failure(self, error: BucketError) -> None:
        self.works, self._trouble, self._failed_at = False, error.message, time.monotonic()

    def on_chunk_moved(self) -> None:
        self._trouble = ""

    async def probe(self, url: str) -> bool:
        """Return whether the object store can be used, and try `url` unless that is known."""
        async with self._probing:
            if not self.is_known:
                _pool(os.getpid())  # Its import must not count against the time.
                try:
                    async with asyncio.timeout(_PROBE_S):
                        await request("GET", url, {}, silence_s=_PROBE_S)
                    self.works = True
                except BucketError as error:
                    self.on_failure(error)
                except TimeoutError:
                    self.on_failure(BucketError(url, "is slow to answer"))
        return self.works


async def request(
    method: str, url: str, headers: dict[str, str], body: bytes = b"", silence_s: float = _SILENCE_S
) -> bytes:
    """Return the reply's body, or raise `BucketError`. A cancelled caller does not wait for it."""
    import urllib3

    pool = _pool(os.getpid())

    def send() -> bytes:
        # A file is sent in blocks, so the timeout applies to each block and not to the whole.
        file = io.BytesIO(body) if body else None
        try:
            reply = pool.request(
                method, url, file, headers=headers, timeout=silence_s, preload_content=False
            )
            with reply:
                data = reply.read(limits.OBJECT_BYTES + 1, decode_content=False)
                reply.read(1)  # Reaching the end returns the connection to the pool.
        except urllib3.exceptions.SSLError as error:
            remedy = "for a private authority, set SSL_CERT_FILE"
            raise BucketError(url, f"fails TLS ({error!s:.120}); {remedy}") from None
        except urllib3.exceptions.HTTPError as error:
            raise BucketError(url, f"does not answer ({type(error).__name__})") from None
        if reply.status != 200:
            code = f" {found[1].decode()}" if (found := _ERROR_CODE.search(data)) else ""
            raise BucketError(url, f"answers {reply.status}{code}")
        return data

    return await detached(send)


@functools.cache
def _pool(_process: int) -> "urllib3.PoolManager":
    """Return the connections, which are per process because they do not survive a fork."""
    import urllib3

    share_one_heap()
    return urllib3.PoolManager(maxsize=_CONNECTIONS, retries=False, blocksize=_BLOCK_BYTES)
