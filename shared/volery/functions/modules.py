"""Finds the user's own modules that calls need, so that their source can be sent with the calls.

A module is the user's own if it is neither part of Python nor installed in it. Each top-level
module or package becomes one zip file, which a task uses only if its node lacks identical source.
"""

import ast
import contextlib
import functools
import importlib.util
import io
import itertools
import os
import site
import sys
import sysconfig
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from volery import limits
from volery.functions import randomness

_MAX_FILES = 5_000
_ON_EVERY_NODE = ("__main__", "volery", "volery_services")


class _Package(NamedTuple):
    archive: bytes | None
    """The zipped source. None if the package is not the user's own, or is too large to send."""
    imports: frozenset[str] = frozenset()


class OwnModules:
    """Caches zipped modules, so that all batches of a `map` or an executor get the same source."""

    def __init__(self) -> None:
        self._packages: dict[str, _Package] = {}

    def archives(self, names: Iterable[str]) -> dict[str, bytes]:
        """Return zip files, by top-level name, for these modules and all that they import."""
        wanted = list(dict.fromkeys(name.partition(".")[0] for name in names))
        for name in wanted:
            if name not in self._packages:
                self._packages[name] = _zip_package(name)
            wanted += self._packages[name].imports.difference(wanted)
        return {name: it for name in sorted(wanted) if (it := self._packages[name].archive)}


def import_path(sent_from: Path | None) -> list[str]:
    """Return a task's search path for the user's modules. Relative entries are among sent files."""
    own = [Path(entry).absolute() for entry in sys.path if not _is_installed(entry)]
    sent = [it.relative_to(sent_from) for it in own if sent_from and it.is_relative_to(sent_from)]
    entries = [*sent, ".", *own] if sent_from else [*own, "."]
    return list(dict.fromkeys(map(str, entries)))


def _zip_package(name: str) -> _Package:
    sources = list(itertools.islice(_sources(name), _MAX_FILES + 1))
    size = sum(path.stat().st_size for path, _ in sources)
    if not 0 < len(sources) <= _MAX_FILES or size > limits.MODULE_BYTES:
        return _Package(None)
    buffer, imports = io.BytesIO(), set[str]()
    with zipfile.ZipFile(buffer, "w") as archive:
        for folder in sorted({parent for _, member in sources for parent in member.parents[:-1]}):
            archive.writestr(zipfile.ZipInfo(f"{folder}/"), b"")  # For namespace packages.
        for path, member in sources:
            archive.writestr(zipfile.ZipInfo(str(member)), source := path.read_bytes())
            imported, constants = _parse(source)
            imports |= imported
            _warn_of_changed_constants(constants, ".".join(member.with_suffix("").parts))
    randomness.warn_of_seeded_modules(name)
    return _Package(buffer.getvalue(), frozenset(imports))


def _sources(name: str) -> Iterator[tuple[Path, Path]]:
    """Yield each source file of one of the user's own modules, and its path in the zip file."""
    if name in _ON_EVERY_NODE or not name.isidentifier():
        return
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    if spec and spec.submodule_search_locations is None:
        origin = spec.origin or ""
        if origin.endswith(".py") and not _is_installed(origin) and os.path.isfile(origin):
            yield Path(origin), Path(f"{name}.py")
        return
    locations = (spec and spec.submodule_search_locations) or ()
    for top in dict.fromkeys(map(os.path.abspath, locations)):
        for folder, inner, files in () if _is_installed(top) else os.walk(top):
            inner[:] = sorted(filter(str.isidentifier, inner))
            paths = (Path(folder, file) for file in sorted(files) if file.endswith(".py"))
            yield from ((it, name / it.relative_to(top)) for it in paths if it.is_file())


@functools.lru_cache(_MAX_FILES)
def _parse(source: bytes) -> tuple[frozenset[str], dict[str, object]]:
    """Return a module's imports and constants. The cache spares each later `map` the parsing."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The task reports the error if it imports this file.
        return frozenset(), {}
    return frozenset(_imported_by(tree)), dict(_constants_in(tree))


def _imported_by(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _constants_in(tree: ast.Module) -> Iterator[tuple[str, object]]:
    """Yield (name, value) for each public literal that the top level mentions only once."""
    outside = (it for it in tree.body if not isinstance(it, ast.FunctionDef | ast.ClassDef))
    mentions = Counter(
        it.id for node in outside for it in ast.walk(node) if isinstance(it, ast.Name)
    )
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(variable)], value) | ast.AnnAssign(
                ast.Name(variable), _, ast.expr() as value
            ) if mentions[variable] == 1 and not variable.startswith("_"):
                with contextlib.suppress(ValueError, TypeError):
                    if (written := ast.literal_eval(value)) not in (None, [], {}):
                        yield variable, written


def _warn_of_changed_constants(constants: dict[str, object], name: str) -> None:
    """Warn of constants that were changed after import, since a task sees the source's values."""
    current = getattr(sys.modules.get(name.removesuffix(".__init__")), "__dict__", {})
    for variable, written in constants.items():
        with contextlib.suppress(ValueError, TypeError):  # An array has no truth value.
            if written != current.get(variable, written):
                cause = f"{name}.{variable} differs here from its source, which tasks will use"
                warnings.warn(f"{cause}; pass it as an argument", RuntimeWarning, stacklevel=1)


def _is_installed(path: str) -> bool:
    """Return whether `path` is inside this interpreter's library or site-packages folders."""
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    places = [library, *site.getsitepackages(), site.getusersitepackages()]
    return any(map(Path(path).absolute().is_relative_to, places))
