"""Parses the names of container images, by the rules of Docker and of the OCI image layout."""

import hashlib
import re
from typing import NamedTuple

LAYOUT = "oci:"
DIGEST_PATTERN = r"sha256:[0-9a-f]{64}"

_DEFAULT_REGISTRY = "docker.io"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_REGISTRY = re.compile(rf"({_LABEL}(\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(:[0-9]{{1,5}})?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_CHARACTERS = 400
_EXPECTED = "expected a name such as registry.example.com/team/tool:1.2, or oci:DIRECTORY[:TAG]"


class ImageName(NamedTuple):
    registry: str | None
    """The registry's host and port, or None for a layout on the node."""
    path: str
    """The repository in the registry, or the layout's directory."""
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> "ImageName":
        """Split an image's name into its parts, or raise `ValueError`."""
        if len(text) > _CHARACTERS:
            raise ValueError(f"is longer than {_CHARACTERS} characters")
        if text.startswith(LAYOUT):
            return _in_layout(text.removeprefix(LAYOUT))
        name, has_digest, digest = text.removeprefix("docker://").partition("@")
        if has_digest and not re.fullmatch(DIGEST_PATTERN, digest):
            raise ValueError("expected sha256: and 64 hexadecimal digits after the @")
        first, has_more, rest = name.partition("/")
        has_registry = has_more and (first == "localhost" or "." in first or ":" in first)
        registry, name = (first, rest) if has_registry else (_DEFAULT_REGISTRY, name)
        path, has_tag, tag = name.partition(":")
        if path != path.lower():
            raise ValueError("the name of a repository must be in lower case")
        are_valid = _REGISTRY.fullmatch(registry), *map(_COMPONENT.fullmatch, path.split("/"))
        if not all(are_valid) or (has_tag and not _TAG.fullmatch(tag)):
            raise ValueError(_EXPECTED)
        if registry == _DEFAULT_REGISTRY and "/" not in path:
            path = f"library/{path}"
        return cls(registry, path, tag or (None if digest else "latest"), digest or None)


def checked(text: str) -> str:
    ImageName.parse(text)
    return text


def cache_alias(user: str, image: str) -> str:
    """Return the digest by which a node tells the scheduler that it has this user's image."""
    return hashlib.sha256(f"image {user} {image}".encode()).hexdigest()


def _in_layout(text: str) -> ImageName:
    text, has_digest, digest = text.rpartition("@") if "@sha256:" in text else (text, "", "")
    if has_digest and not re.fullmatch(DIGEST_PATTERN, digest):
        raise ValueError("expected sha256: and 64 hexadecimal digits after the @")
    path, _, tag = text.partition(":")
    if not path.startswith("/"):
        raise ValueError("the directory after oci: must be an absolute path on the nodes")
    return ImageName(None, path, tag or None, digest or None)
