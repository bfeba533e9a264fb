"""The request by which the nodes of a job agree on one digest for its image."""

from typing import Annotated

from pydantic import Field

from volery.messages.image_names import DIGEST_PATTERN
from volery.messages.secrets import AskSecrets
from volery.wire import Base64Bytes, Message


class AskImage(AskSecrets):
    """Asks which digest a rank's image has, and for the login to its registry."""

    digest: Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")] | None = None
    """What the node has resolved the image's name to. The first to be logged holds for the job."""


class PinnedImage(Message):
    sealed: Base64Bytes
    """The digest, a NUL and the login, encrypted. Either is empty if the job has none yet."""
