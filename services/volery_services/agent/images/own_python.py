"""Makes the agent's Python and Volery usable inside any image, as for `volery checkpoint`.

Their folders and the node's libraries are mounted below `HOST`. The node's dynamic loader starts
that Python, so the image needs neither a Python nor the same C library.
"""

import functools
import os
import re
import shlex
import site
import sys
from pathlib import Path
from typing import NamedTuple

from volery_services.agent.pool import environment

OURS = "/.volery"
"""The folder in a container that holds all that Volery adds."""
HOST, PROGRAMS = f"{OURS}/host", f"{OURS}/bin"
PYTHON = f"{PROGRAMS}/python"

_MODULES = f"{OURS}/python"  # `python_startup` puts it last on the path of the image's own Python.
_LOADER = re.compile(r"ld(-linux|-musl|64|-\d).*\.so.*|ld64\.so.*")
_LIBRARY = re.compile(r"lib.*\.so.*")


class OwnPython(NamedTuple):
    folders: list[str]
    """The node's folders to mount, each at its own path below `HOST`."""
    command: list[str]
    path: list[str]

    def bare(self, module: str) -> list[str]:
        """Return what `environment.bare_python` does, for use in a container."""
        return environment.bare_python(module, self.command, _inside)

    @property
    def programs(self) -> dict[str, str]:
        start = (
            f"#!/bin/sh\nunset LD_PRELOAD PYTHONHOME\nexport PYTHONPATH={shlex.quote(self._path)}"
        )
        python = f"{start}\nexec {shlex.join(self.command)} -S"
        volery = f'{python} -P -m volery_services "$@"\n'
        return {PYTHON: f'{python} "$@"\n', f"{PROGRAMS}/volery": volery}

    @property
    def links(self) -> dict[str, str]:
        return {f"{_MODULES}/volery": _inside(f"{environment.SHARED_PACKAGES}/volery")}

    @property
    def _path(self) -> str:
        return os.pathsep.join(self.path)


@functools.cache
def find() -> OwnPython:
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = sorted({line[line.index(" /") + 1 :] for line in lines if " /" in line})
    loaders = [it for it in mapped if _LOADER.fullmatch(os.path.basename(it))]
    packages = [environment.PACKAGES, environment.SHARED_PACKAGES, *site.getsitepackages()]
    packages = list(dict.fromkeys(map(os.path.realpath, filter(os.path.isdir, packages))))
    libraries = [it for it in mapped if _LIBRARY.fullmatch(os.path.basename(it))]
    places = sorted({os.path.dirname(it) for it in (*loaders, *libraries)})
    places = [it for it in places if not _is_within(it, packages)]  # Those find their own.
    python = os.path.realpath(sys._base_executable)  # type: ignore[attr-defined]
    wanted = {os.path.realpath(sys.base_prefix), os.path.dirname(python), *packages, *places}
    options = ["--library-path", ":".join(map(_inside, places))]
    return OwnPython(
        folders=sorted(it for it in wanted if not _is_within(it, list(wanted))),
        command=[*([_inside(loaders[0]), *options] if loaders else ()), _inside(python)],
        path=list(map(_inside, packages)),
    )


def _inside(path: str) -> str:
    return HOST + os.path.realpath(path)


def _is_within(path: str, folders: list[str]) -> bool:
    return any(path.startswith(f"{folder}/") for folder in folders)
