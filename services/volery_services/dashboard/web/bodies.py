"""Reads the body of an HTTP request within bounds, and makes JSON responses."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from volery.errors import VoleryError

_BODY_S = 10


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_S):
            async for part in request.stream():
                body += part
                if len(body) > max_bytes:
                    raise VoleryError("too_large", f"the request is over {max_bytes:,} bytes")
    except (TimeoutError, ClientDisconnect):
        raise VoleryError("invalid", "the request did not arrive whole") from None
    return bytes(body)


def json_response(payload: bytes, status: int = 200) -> Response:
    return Response(payload, status, media_type="application/json")
