"""Keeps chunks as objects in an S3-compatible store, and signs addresses for others to use.

An object is written once, under a number that is never used again. So a late delete cannot hit a
newer copy, and no list or read has to be consistent with anything. No object is large enough to
need S3's multipart uploads.
"""

import asyncio
import base64
import contextlib
import re
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from nats.js.api import StreamConfig

from volery.errors import VoleryError
from volery.files.detached import detached
from volery.files.direct import PROBE_BYTES
from volery.files.heap import share_one_heap
from volery.runtime.streams import Stream
from volery.transport.bus import Bus
from volery_services.store.catalogue import ADDRESS_S, FIRST_OBJECT

T = TypeVar("T")

_SUBJECT = "volery.bucket"
_FOLDER_STREAM = StreamConfig("VOLERY_BUCKET", subjects=[_SUBJECT])
_IN_USE = b"in use"
"""This follows the folder's name in its stream, once the folder has been made."""
_PROBE = "probe"
_NAME = re.compile(r"[0-9a-f]{15}[89a-f]")
_CALLS_AT_ONCE = 8
_CONNECT_S, _SILENCE_S = 3, 10
_REOPEN_S = 3.0


class BucketSettings(NamedTuple):
    url: str
    """As in `s3://bucket/prefix`."""
    endpoint: str | None = None


class Bucket:
    """Each call raises `unavailable` if the object store fails or refuses it."""

    def __init__(self, bus: Bus, settings: BucketSettings) -> None:
        self._settings = settings
        self._name, _, self._prefix = settings.url.removeprefix("s3://").partition("/")
        self._folder_stream = Stream(bus, _FOLDER_STREAM, _SILENCE_S)
        self._folder = ""
        self._client: Any = None
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._opening = asyncio.Lock()
        self._failure: VoleryError | None = None
        self._retry_at = 0.0
        self._last_place = FIRST_OBJECT
        share_one_heap()

    def new_place(self) -> int:
        """Return a number from the clock, so that of two copies the later has the higher one."""
        self._last_place = max(self._last_place + 1, FIRST_OBJECT + time.time_ns())
        return self._last_place

    async def open(self, *, may_be_gone: bool = False) -> None:
        """Find this cluster's folder in the bucket, or make it if it is new or `may_be_gone`."""
        if self._client:
            return
        # A try is slow and costly, so the many requests that an outage holds up share its error.
        if not (self._failure and (self._opening.locked() or time.monotonic() < self._retry_at)):
            async with self._opening:
                if not self._client and time.monotonic() >= self._retry_at:
                    try:
                        self._client = await self._new_client(may_be_gone)
                    except VoleryError as error:
                        self._failure, self._retry_at = error, time.monotonic() + _REOPEN_S
        if not self._client and self._failure:
            raise VoleryError(self._failure.code, self._failure.message)

    async def write(self, place: int, data: bytes) -> None:
        await self._call(lambda: self._client.put_object(**self._object(place), Body=data))

    async def read(self, place: int, span: range | None = None) -> bytes | None:
        """Return the object's bytes, or those in `span`, or None if there is no such object."""
        part = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        return await self._call(lambda: _get(self._client, self._object(place) | part))

    async def delete(self, place: int) -> None:
        # Stores disagree on the checksum that a delete of many objects needs.
        await self._call(lambda: self._client.delete_object(**self._object(place)))

    async def list_page(self, cursor: str | None) -> tuple[list[int], str | None]:
        """Return up to 1,000 of this cluster's objects, and a cursor if there are more."""
        rest = {"ContinuationToken": cursor} if cursor else {}
        page = await self._call(lambda: self._list(self._client, **rest))
        names = (found["Key"].removeprefix(self._folder) for found in page.get("Contents", ()))
        places = [int(name[::-1], 16) for name in names if _NAME.fullmatch(name)]
        return places, page.get("NextContinuationToken")

    async def sign_probe(self) -> str:
        return await self._call(lambda: self._sign("get_object", self._named(_PROBE)))

    async def sign_get(self, place: int) -> str:
        return await self._call(lambda: self._sign("get_object", self._object(place)))

    async def sign_put(self, place: int, digest: str, size: int) -> tuple[str, dict[str, str]]:
        """Return an address and its headers, which allow only an object of this size and hash."""
        checksum = base64.b64encode(bytes.fromhex(digest)).decode()
        signed = {"ContentLength": size, "ChecksumSHA256": checksum}
        url = await self._call(lambda: self._sign("put_object", self._object(place) | signed))
        return url, {"Content-Length": str(size), "x-amz-checksum-sha256": checksum}

    def _sign(self, operation: str, fields: dict[str, Any]) -> str:
        url: str = self._client.generate_presigned_url(operation, fields, ExpiresIn=ADDRESS_S)
        return url

    def _object(self, place: int) -> dict[str, Any]:
        # S3 limits the rate of requests for each prefix, so the digit that varies most is first.
        return self._named(f"{place:016x}"[::-1])

    def _named(self, name: str) -> dict[str, Any]:
        return {"Bucket": self._name, "Key": self._folder + name}

    def _list(self, client: Any, **options: object) -> Any:
        return client.list_objects_v2(Bucket=self._name, Prefix=self._folder, **options)

    async def _own_folder(self) -> str:
        """Return a folder whose random name is kept on the bus.

        The store deletes the objects that it does not know, so clusters must not share a folder.
        """
        stream = self._folder_stream
        await stream.create()
        while not (stored := await stream.next(_SUBJECT, 1)):  # Of two names, the first counts.
            await stream.append(_SUBJECT, secrets.token_hex(8).encode())
        return "/".join(filter(None, (self._prefix.strip("/"), stored.data.decode()))) + "/"

    async def _new_client(self, may_be_gone: bool) -> Any:
        self._folder = self._folder or await self._own_folder()
        last = await self._folder_stream.last(_SUBJECT)
        is_new = not last or last.data != _IN_USE
        client = await self._in_thread(partial(self._connect, is_new or may_be_gone))
        if is_new:
            await self._folder_stream.append(_SUBJECT, _IN_USE)
        return client

    def _connect(self, may_make_folder: bool) -> Any:
        create = client_maker(self._settings.endpoint)
        # The client follows a redirect to the bucket's region, but a signed address cannot.
        page = self._list(create(), MaxKeys=1)
        region = page["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        client, probe = create(region_name=region or None), self._named(_PROBE)
        if not (page.get("Contents") or may_make_folder):
            # Otherwise every checkpoint would count as damaged, and its task would start afresh.
            raise self._error(
                f"lacks this cluster's folder {self._folder}; copy it there, restore a backup, "
                "or put any object in it to give up the stored files"
            )
        # A bucket that is full must still open, or nothing could be read or deleted.
        if len(_get(client, probe) or b"") != PROBE_BYTES:
            client.put_object(**probe, Body=secrets.token_bytes(PROBE_BYTES))
            if len(_get(client, probe) or b"") != PROBE_BYTES:
                raise self._error("does not keep what it is sent; check `file_store_endpoint`")
        return client

    async def _call(self, work: Callable[[], T]) -> T:
        await self.open()
        return await self._in_thread(work)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with self._naming_the_cause():
                return work()

        async with self._calls:
            return await detached(run)

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        from botocore.exceptions import ClientError

        try:
            yield
        except VoleryError:
            raise
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            raise self._error(f"refuses {error.operation_name}: {code}") from None
        except Exception as error:  # For a bad address or reply, botocore raises plain errors.
            raise self._error(f"cannot be used: {error!s:.200}") from None

    def _error(self, cause: str) -> VoleryError:
        # A wrong setting counts as an outage too, so that results wait until it is put right.
        return VoleryError("unavailable", f"the object store {self._settings.url} {cause}")


def client_maker(endpoint: str | None) -> Callable[..., Any]:
    import botocore.config
    import botocore.session

    create = partial(botocore.session.get_session().create_client, "s3", endpoint_url=endpoint)
    # An endpoint may come from Amazon's own settings too. A client for it needs no credentials.
    unsigned = create(config=botocore.config.Config(signature_version=botocore.UNSIGNED))
    is_amazon = ".amazonaws.com" in unsigned.meta.endpoint_url
    config = botocore.config.Config(
        signature_version="s3v4",
        # With "auto", signed addresses name Amazon's global host, which newer regions refuse.
        s3={"addressing_style": "virtual" if is_amazon else "path"},
        connect_timeout=_CONNECT_S,
        read_timeout=_SILENCE_S,
        retries={"mode": "standard", "total_max_attempts": 2},
        # Chunks have their own hashes, and many stores refuse the checksums that S3 added.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return partial(create, config=config)


def _get(client: Any, fields: dict[str, Any]) -> bytes | None:
    with contextlib.suppress(client.exceptions.NoSuchKey):
        data: bytes = client.get_object(**fields)["Body"].read()
        return data
    return None


def required(bucket: Bucket | None) -> Bucket:
    if not bucket:
        cause = "the object store holds this, but `file_store` is not set"
        raise VoleryError("unavailable", cause)
    return bucket
