"""Finds the user's own modules that calls need, so that their source can travel with the calls.

A module is the user's own if it is not part of Python or installed into it. Each top-level module
or package becomes one zip file, which a task uses only if its node lacks the very same source.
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

_MOST_FILES = 5_000
_ON_EVERY_NODE = ("__main__", "volery", "volery_services")


class _Package(NamedTuple):
    archive: bytes | None
    """None if it is not the user's own, or too large to send."""
    imports: frozenset[str] = frozenset()


class _Parsed(NamedTuple):
    imports: frozenset[str]
    settings: dict[str, object]


class OwnModules:
    """Reads each module once, so all the batches of a `map` or an executor get the same source."""

    def __init__(self) -> None:
        self._packages: dict[str, _Package] = {}

    def archives(self, names: Iterable[str]) -> dict[str, bytes]:
        """By top-level name, the zip files for these modules and for all that they import."""
        wanted = list(dict.fromkeys(name.partition(".")[0] for name in names))
        for name in wanted:
            if name not in self._packages:
                self._packages[name] = _read(name)
            wanted += self._packages[name].imports.difference(wanted)
        return {name: it for name in sorted(wanted) if (it := self._packages[name].archive)}


def import_path(sent_from: Path | None) -> list[str]:
    """Where a task looks for the user's modules. Relative entries are among the sent files."""
    own = [Path(entry).absolute() for entry in sys.path if not _is_installed(entry)]
    sent = [it.relative_to(sent_from) for it in own if sent_from and it.is_relative_to(sent_from)]
    return list(
        dict.fromkeys(map(str, [*sent, *own, "."] if not sent_from else [*sent, ".", *own]))
    )


def _read(name: str) -> _Package:
    sources = list(itertools.islice(_sources(name), _MOST_FILES + 1))
    size = sum(path.stat().st_size for path, _ in sources)
    if not 0 < len(sources) <= _MOST_FILES or size > limits.MODULE_BYTES:
        return _Package(None)
    buffer, imports = io.BytesIO(), set[str]()
    with zipfile.ZipFile(buffer, "w") as archive:
        for folder in sorted({parent for _, place in sources for parent in place.parents[:-1]}):
            archive.writestr(zipfile.ZipInfo(f"{folder}/"), b"")  # For namespace packages.
        for path, place in sources:
            archive.writestr(zipfile.ZipInfo(str(place)), source := path.read_bytes())
            imports.update((parsed := _parse(source)).imports)
            _warn_of_changed_settings(parsed.settings, ".".join(place.with_suffix("").parts))
    randomness.warn_of_seeded_modules(
        it for it in list(sys.modules) if it.partition(".")[0] == name
    )
    return _Package(buffer.getvalue(), frozenset(imports))


def _sources(name: str) -> Iterator[tuple[Path, Path]]:
    """The module's source files, each with its path from the folder that holds the module."""
    if name in _ON_EVERY_NODE or not name.isidentifier():
        return
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    if spec and spec.submodule_search_locations is None:
        if spec.origin and spec.origin.endswith(".py") and not _is_installed(spec.origin):
            yield from [(Path(spec.origin), Path(f"{name}.py"))] * os.path.isfile(spec.origin)
        return
    for top in dict.fromkeys(
        map(os.path.abspath, (spec and spec.submodule_search_locations) or ())
    ):
        for folder, inner, files in () if _is_installed(top) else os.walk(top):
            inner[:] = sorted(filter(str.isidentifier, inner))
            paths = (Path(folder, file) for file in sorted(files) if file.endswith(".py"))
            yield from ((it, name / it.relative_to(top)) for it in paths if it.is_file())


@functools.lru_cache(_MOST_FILES)
def _parse(source: bytes) -> _Parsed:
    """Return a module's imports and constants. The cache spares each later `map` the parsing."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It fails in the task if it is used.
        return _Parsed(frozenset(), {})
    return _Parsed(frozenset(_imported_by(tree)), dict(_settings_in(tree)))


def _imported_by(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _settings_in(tree: ast.Module) -> Iterator[tuple[str, object]]:
    """Yield the public constants that the module's top level mentions once, with their values."""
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


def _warn_of_changed_settings(settings: dict[str, object], name: str) -> None:
    """A task imports the module anew, so it has the source's values and not those set since."""
    here = getattr(sys.modules.get(name.removesuffix(".__init__")), "__dict__", {})
    for variable, written in settings.items():
        with contextlib.suppress(ValueError, TypeError):  # An array has no truth value.
            if written != here.get(variable, written):
                cause = f"{name}.{variable} differs here from its source, which tasks go by"
                warnings.warn(f"{cause}; pass it as an argument", RuntimeWarning, stacklevel=1)


def _is_installed(path: str) -> bool:
    """What is installed belongs to this interpreter alone."""
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    places = [library, *site.getsitepackages(), site.getusersitepackages()]
    return any(map(Path(path).absolute().is_relative_to, places))
