"""Reads the node's Container Device Interface (CDI) files, which say what a GPU needs in an image.

Their hooks are programs for an OCI runtime to call, which bubblewrap is not. So we make the links
that NVIDIA's hooks would, and put the driver's libraries on the library path.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from volery.errors import VoleryError
from volery_services.agent.node.gpus import Gpus

_KIND = "nvidia.com/gpu"
_LIBRARY = re.compile(r"lib.*\.so(\.\d+)*")
_REMEDY = "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)


class DeviceNode(_Part):
    path: str
    host_path: str = ""


class Mount(_Part):
    host_path: str
    container_path: str
    options: list[str] = []


class Hook(_Part):
    args: list[str] = []


class Edits(_Part):
    env: list[str] = []
    device_nodes: list[DeviceNode] = []
    mounts: list[Mount] = []
    hooks: list[Hook] = []

    @property
    def host_paths(self) -> list[str]:
        nodes = [it.host_path or it.path for it in self.device_nodes]
        return [*nodes, *(it.host_path for it in self.mounts if it.host_path.startswith("/"))]

    @property
    def links(self) -> dict[str, str]:
        """The links of `create-symlinks` hooks, each of which is given as `TARGET::PATH`."""
        words = (word for it in self.hooks if "create-symlinks" in it.args for word in it.args)
        pairs = (word.removeprefix("--link=").partition("::") for word in words)
        return {path: target for target, _, path in pairs if path.startswith("/")}

    def libraries(self) -> dict[str, str]:
        """Return each library's path in the container, under all the names that the node has."""
        found: dict[str, str] = {}
        for mount in self.mounts:
            if _LIBRARY.fullmatch(os.path.basename(mount.host_path)):
                found |= dict.fromkeys(_names_of(mount.host_path), mount.container_path)
        return found


class _Device(_Part):
    name: str
    container_edits: Edits = Edits()


class _Description(_Part):
    kind: str
    devices: list[_Device] = []
    container_edits: Edits = Edits()


def edits_for(devices: Sequence[str], gpus: Gpus, folders: Sequence[str]) -> list[Edits]:
    """Return what a container needs for just these GPUs, or raise `VoleryError`."""
    known = {it.name: (file, it) for file in _descriptions(folders) for it in file.devices}
    edits: list[Edits] = []
    for device in devices:
        if not (found := known.get(device) or known.get(gpus.indices.get(device, ""))):
            raise VoleryError("not_found", f"no CDI file describes GPU {device}; {_REMEDY}")
        edits += [it.container_edits for it in found if it.container_edits not in edits]
    for path in (path for it in edits for path in it.host_paths):
        if not os.path.exists(path):
            raise VoleryError("not_found", f"a CDI file names {path}, which is gone; {_REMEDY}")
    return edits


def _descriptions(folders: Sequence[str]) -> Iterator[_Description]:
    """Yield the descriptions of GPUs. As CDI has it, those in later folders override earlier."""
    for path in (path for folder in folders for path in sorted(Path(folder).glob("*"))):
        try:
            found = path.suffix in (".json", ".yaml") and _read(path, path.stat().st_mtime_ns)
        except OSError as error:
            raise VoleryError("damaged", f"cannot read {path}: {error.strerror}") from None
        if found:
            yield found


@functools.lru_cache(16)
def _read(path: Path, _version: int) -> _Description | None:
    import yaml  # Only nodes with GPUs pay for the import. JSON is YAML too.

    if _KIND not in (text := path.read_text(errors="replace")):
        return None
    if path.suffix == ".json":  # Unlike YAML, it may be indented with tabs.
        text = text.replace("\t", " ")
    try:
        found = _Description.model_validate(yaml.safe_load(text))
    except (yaml.YAMLError, ValidationError) as error:
        if isinstance(error, ValidationError):
            place = ".".join(map(str, error.errors()[0]["loc"])) or "its top level"
        else:
            mark = getattr(error, "problem_mark", None)
            place = f"line {mark.line + 1}" if mark else "a character"
        raise VoleryError("damaged", f"{path} is invalid at {place:.80}; {_REMEDY}") from None
    return found if found.kind == _KIND else None


@functools.lru_cache(512)
def _names_of(library: str) -> list[str]:
    """Return its name and those of the links to it, such as libcuda.so.1, which ldconfig made."""
    folder, name = os.path.split(library)
    stem, real = name.partition(".so")[0] + ".so", os.path.realpath(library)
    alike = (it for it in os.listdir(folder) if it.startswith(stem))
    return [it for it in alike if os.path.realpath(f"{folder}/{it}") == real]
