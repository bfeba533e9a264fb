"""The JSON that the page and the gateway exchange to log in."""

import re
from typing import Annotated

from pydantic import Field

from volery.errors import VoleryError
from volery.messages.overview import Secret
from volery.wire import Message, Request


def check_url(url: str, flag: str) -> None:
    if not re.match(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?(/[^#?]*)?$", url):
        raise VoleryError("invalid", f"{flag}: expected an address like http://127.0.0.1:4780")


class LoginRequest(Request):
    user: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=256)]
    password: Secret


class RedeemRequest(Request):
    ticket: Secret


class SessionReply(Message):
    session: str = Field(repr=False)
