"""Reads the few fields that we need from an image's index, manifest and configuration."""

import hashlib
import json
import os
import stat
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from volery import limits
from volery.messages import checks
from volery.messages.image_names import DIGEST_PATTERN
from volery_services.agent.images.tools import TAG, ImageError

_NAME = "org.opencontainers.image.ref.name"
_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_DOCUMENT_BYTES = 4 * limits.MIB
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}

Text = Annotated[str, AfterValidator(checks.plain_text)]
Model = TypeVar("Model", bound=BaseModel)


class Platform(BaseModel):
    os: str = "linux"
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.os:.20}/{self.architecture:.20}"


class Descriptor(BaseModel):
    digest: Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")]
    size: Annotated[int, Field(ge=0)]
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(BaseModel):
    """Either an index, which has `manifests`, or the manifest of one image."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None

    @property
    def download_bytes(self) -> int:
        return sum(it.size for it in (*(self.layers or ()), *filter(None, [self.config])))


class Defaults(BaseModel):
    """What an image says about how to run it. Its `User` is left out, as it gives no rights."""

    entrypoint: list[Text] | None = Field(default=None, alias="Entrypoint")
    command: list[Text] | None = Field(default=None, alias="Cmd")
    env: list[Text] | None = Field(default=None, alias="Env")
    workdir: Text | None = Field(default=None, alias="WorkingDir")

    @property
    def variables(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.env or ())
        return {name: value for name, has_value, value in pairs if name and has_value}


class Configuration(Platform):
    config: Defaults | None = None


def own_platform() -> Platform:
    machine = os.uname().machine
    return Platform(architecture=_ARCHITECTURES.get(machine, machine))


def choose(index: list[Descriptor], own: Platform) -> Descriptor:
    """Return the index's image for this platform. Of several variants, the plainest runs widest."""
    fitting = [it for it in index if not it.platform or str(it.platform) == str(own)]
    if not fitting:
        raise wrong_platform([it.platform for it in index if it.platform], own)
    return min(
        fitting, key=lambda it: (not it.platform, (it.platform and it.platform.variant) or "")
    )


def wrong_platform(offered: list[Platform], own: Platform) -> ImageError:
    names = sorted({str(it) for it in offered if it.os != "unknown"})  # Those are attestations.
    cause = f"it is for {', '.join(names[:6]) or 'no platform'}, and the node is {own}"
    return ImageError(f"{cause}; in a mixed cluster, choose nodes as in --require arch=aarch64")


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def parse(model: type[Model], data: bytes, name: str = "") -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first, name = error.errors()[0], name or model.__name__.lower()
        field = ".".join(map(str, first["loc"]))
        cause = f"{field}: {first['msg']}" if field else first["msg"]
        raise ImageError(f"its {name} is malformed ({cause:.120})") from None


def read_document(path: Path) -> bytes:
    """Read a small file of a layout, which its user may have replaced with a pipe or a huge one."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            is_plain = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            if not is_plain or len(data := file.read(_DOCUMENT_BYTES + 1)) > _DOCUMENT_BYTES:
                raise ImageError(f"{path!s:.200} is no file of an image")
    except OSError as error:
        raise ImageError(f"cannot read {path!s:.200}: {error.strerror}") from None
    return data


def blob_path(layout: Path, digest: str) -> Path:
    return layout / "blobs" / digest.replace(":", "/")


def read_blob(layout: Path, digest: str) -> bytes:
    if digest_of(data := read_document(blob_path(layout, digest))) != digest:
        raise ImageError(f"its blob {digest} is damaged")
    return data


def digest_in_layout(layout: Path, tag: str | None) -> str:
    """Return the digest of the image with this tag or, without one, of the layout's only image."""
    listed = parse(Manifest, read_document(layout / "index.json"), "index.json").manifests or []
    tags = {(it.annotations or {}).get(_NAME, ""): it.digest for it in listed}
    if tag is None and len(listed) == 1:
        return listed[0].digest
    if (tag or "latest") not in tags:
        known = ", ".join(filter(None, sorted(tags)))[:150] or "none"
        cause = "it does not exist" if tag else "it needs a tag, as in oci:DIRECTORY:TAG"
        raise ImageError(f"{cause}; the tags in that directory are: {known}")
    return tags[tag or "latest"]


def write_index(layout: Path, manifest: bytes) -> None:
    """Make `layout` list just this manifest, as `TAG`. Its blobs must be there already."""
    kind = json.loads(manifest).get("mediaType") or _MANIFEST_TYPE
    listed = {"mediaType": kind, "digest": digest_of(manifest), "size": len(manifest)}
    index = {"schemaVersion": 2, "manifests": [listed | {"annotations": {_NAME: TAG}}]}
    (layout / "index.json").write_text(json.dumps(index))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
