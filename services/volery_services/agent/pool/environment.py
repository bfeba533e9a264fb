"""The environment of the agent's child processes: variables, locale, threads and Python setup."""

import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import volery
import volery_services
from volery.messages.stored_job import StoredJob
from volery.submitter import LOCALE_VARIABLE
from volery_services.agent import layout

_INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ"),
)
_THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"),
    *("GOMAXPROCS", "LOKY_MAX_CPU_COUNT", "PYTHON_CPU_COUNT"),
)
"""OpenBLAS, MKL, BLIS, numexpr and PyTorch follow the first. Their own variables are left unset,
because those would override a script that sets `OMP_NUM_THREADS` itself."""
_ONE_PROCESS_PER_CPU = re.compile(r"\b(mpirun|mpiexec|nproc[-_]per[-_]node)\b")
_LOCALE_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)
_FALLBACK_LOCALE = "C.UTF-8"
_LC_CTYPE_MASK = 1
PACKAGES = str(Path(volery_services.__file__).parent.parent)
SHARED_PACKAGES = str(Path(volery.__file__).parent.parent)


@functools.cache
def of_node() -> Mapping[str, str]:
    """Return the agent's variables that tasks inherit. The others may hold its secrets."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def with_locale(env: Mapping[str, str], locale: Mapping[str, str]) -> dict[str, str]:
    """Replace the node's locale by the submitter's, since it decides how `sort` orders lines."""
    if not locale:
        return dict(env)
    kept = {n: text for n, text in env.items() if n == "TZ" or not LOCALE_VARIABLE.fullmatch(n)}
    return kept | {
        name: text if name in ("TZ", "LANGUAGE") or _is_installed(text) else _FALLBACK_LOCALE
        for name, text in locale.items()
    }


def whole_cpus(spec: StoredJob, node_millicpus: int) -> int:
    """Return the number of CPUs that one rank may use, rounded up."""
    has_whole_node = spec.exclusive and (spec.nodes or spec.rank_count == 1)
    return math.ceil(node_millicpus / 1000 if has_whole_node else spec.cpus)


def thread_counts(spec: StoredJob, cpus: int) -> dict[str, str]:
    """Return variables that size thread pools to the rank's CPUs instead of the machine's.

    Under mpirun or torchrun, the CPUs are divided among the worker processes.
    """
    text = " ".join((*spec.command, spec.script or ""))
    threads = cpus // spec.gpus if spec.gpus and "torchrun" in text else cpus
    if spec.launch == "first" or (threads > 1 and _ONE_PROCESS_PER_CPU.search(text)):
        threads = 1
    return dict.fromkeys(_THREAD_COUNTS, str(cpus)) | {"OMP_NUM_THREADS": str(max(threads, 1))}


def install_python_startup(folder: Path) -> None:
    """Copy `python_startup` into a keeper's folder, where a job of any account can read it."""
    (place := folder / layout.PYTHON_STARTUP).mkdir()
    (module := place / "sitecustomize.py").write_bytes(_python_startup())
    module.chmod(0o644)
    place.chmod(0o755)


def python_path(env: Mapping[str, str], folder: Path) -> str:
    paths = f"{folder}/{layout.PYTHON_STARTUP}", env.get("PYTHONPATH")
    return os.pathsep.join(filter(None, paths))


def bare_python(
    module: str, python: Sequence[str] = (sys.executable,), place: Callable[[str], str] = str
) -> list[str]:
    """Return a command that calls an agent module's `main` with only the standard library.

    In a container, `python` starts the interpreter, and `place` says where a folder of ours is.
    """
    start = (
        f"import sys; sys.path += [sys.argv[1], {place(SHARED_PACKAGES)!a}]; "
        f"from volery_services.agent.{module} import main; main(*sys.argv[2:])"
    )
    return [*python, "-I", "-S", "-X", "utf8", "-c", start, place(PACKAGES)]


@functools.cache
def _python_startup() -> bytes:
    return Path(__file__).with_name("python_startup.py").read_bytes()


@functools.lru_cache(64)
def _is_installed(locale: str) -> bool:
    """Return whether the node has the locale, without changing the agent's own."""
    libc = ctypes.CDLL(None)
    libc.newlocale.restype = ctypes.c_void_p
    if not _LOCALE_NAME.fullmatch(locale):  # The C library would take a path, and read it as root.
        return False
    if handle := libc.newlocale(_LC_CTYPE_MASK, locale.encode(), None):
        libc.freelocale(ctypes.c_void_p(handle))
    return bool(handle)
