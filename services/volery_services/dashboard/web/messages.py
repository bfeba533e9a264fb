"""Logging in: from the page over HTTP, and for `volery dashboard` over the bus."""

import re
from typing import Annotated

from pydantic import Field

from volery.errors import VoleryError
from volery.wire import Message, Request

LINK = "link"
"""The verb that trades a password for a one-time link."""
LINK_LASTS_S = 120

Secret = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=256, repr=False)]


def check_url(url: str, flag: str) -> None:
    if not re.match(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?(/[^#?]*)?$", url):
        raise VoleryError("invalid", f"{flag}: expected an address like http://127.0.0.1:4780")


class Login(Request):
    user: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=256)]
    password: Secret


class AskLink(Request):
    password: Secret


class Link(Message):
    url: str
    ticket: str = Field(repr=False)


class Redeem(Request):
    ticket: Secret


class Admitted(Message):
    session: str = Field(repr=False)
