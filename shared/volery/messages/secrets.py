"""The requests and replies about secrets. Only a node gets a value, and that is encrypted."""

from typing import Annotated

from pydantic import AfterValidator, Field

from volery import limits
from volery.messages.protocol import Count, Token
from volery.messages.spec import Digest, SecretName, Text
from volery.units import Size
from volery.wire import Base64Bytes, Message, Request


def _within_limit(value: str) -> str:
    if not value:
        raise ValueError("it is empty")
    if len(value.encode()) > limits.SECRET_BYTES:
        raise ValueError(f"it is over the limit of {Size(limits.SECRET_BYTES)}")
    return value


class AboutSecret(Request):
    secret: SecretName
    """The secret's name, which is also that of the task's variable."""


class SetSecret(AboutSecret):
    value: Annotated[Text, AfterValidator(_within_limit)] = Field(repr=False)


class ListSecrets(Request):
    pass


class SecretInfo(Message):
    name: str
    set_at: float
    is_readable: bool
    """False if it was encrypted with another cluster's key, so that it must be set again."""


class Secrets(Message):
    secrets: list[SecretInfo]


class AskSecrets(Message):
    """Asks for the values of a rank's secrets.

    Agents that share a credential can overhear each other's replies, but not their requests. So
    the request proves which agent sent it, and brings the key for its reply.
    """

    token: Token
    rank: Count
    identity: Token = Field(repr=False)
    key: Digest = Field(repr=False)


class SealedSecrets(Message):
    data: Base64Bytes
    """The values in the order of the job's `secrets`, joined by NULs, and encrypted."""
