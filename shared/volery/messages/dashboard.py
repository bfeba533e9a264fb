"""The request and reply of the verb `link`, which trades a password for a one-time login link."""

from typing import Annotated

from pydantic import Field

from volery.wire import Message, Request

LINK_LASTS_S = 120

Secret = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=256, repr=False)]


class AskLink(Request):
    password: Secret


class LoginLink(Message):
    """To log in, open `url` with `#ticket=` and the ticket appended. It works once."""

    url: str
    ticket: str = Field(repr=False)
