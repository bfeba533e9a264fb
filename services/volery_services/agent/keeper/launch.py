"""Starts a rank's program, with the job's rights from the first path that the job names."""

import _signal  # type: ignore[import-not-found]
import errno
import marshal
import os

from volery_services.agent.keeper import files, landlock, mounts, rights, tree
from volery_services.agent.keeper.output_file import OutputFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    Order = dict[str, Any]

Failure = dict[str, object]
"""The end of a rank whose program would not start."""

_NODE_FAULTS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_ALL_SIGNALS = set(range(1, 32)) - {tree.SIGKILL, tree.SIGSTOP}
_IGNORED_SIGNALS = [n for n in _ALL_SIGNALS if _signal.getsignal(n) == _signal.SIG_IGN]
"""By Python, and perhaps by `nohup` or `&`. They would stay so across an exec."""

_OWN_UMASK = os.umask(0)
os.umask(_OWN_UMASK)

_rules = landlock.Rules()


class Streams:
    """What a rank's standard streams are to be connected to."""

    def __init__(self, stdin: int | None, spools: list[int], file: OutputFile | None) -> None:
        self.stdin = stdin
        self.spools = spools
        self.file = file


def directly(order: "Order", streams: Streams) -> int | Failure:
    """With our own rights, which spares a fork."""
    try:
        return _start(order, streams, _spawn)
    finally:
        os.chdir("/")
        os.umask(_OWN_UMASK)


def confined(order: "Order", streams: Streams, complaints: int) -> int:
    """A failure is left in `complaints`. We never wait for it: the job can stop our child."""
    for pipe in (streams.stdin, *streams.spools) if order["ids"] else ():
        if pipe is not None:
            os.fchown(pipe, *order["ids"][:2])  # Or it could not open /dev/stdout.
    walls, has_mounts = order["walls"], order["mounts"] is not None
    ruleset = _rules.ruleset_for(*walls) if walls and not has_mounts else None
    if pid := os.fork():
        return pid
    try:
        try:
            os.setsid()
            if has_mounts:  # Landlock's rules must name the folders that the job will see.
                mounts.enter(order["mounts"])
                ruleset = landlock.Rules().ruleset_for(*walls) if walls else None
            rights.take_in_process(order["ids"], ruleset)
            outcome = _start(order, streams, _become)
        except OSError as error:
            outcome = node_fault("cannot take on the job's rights", error)
        os.write(complaints, marshal.dumps(outcome, files.MARSHAL_VERSION))
    finally:
        os._exit(126)


def node_fault(step: str, error: OSError) -> Failure:
    return {"cause": "returned", "detail": f"{step}: {error.strerror}", "exit_code": 126}


def _start(
    order: "Order", streams: Streams, run: "Callable[[Order, dict[int, int]], int]"
) -> int | Failure:
    step, output = f"cannot start in {order['cwd']}", None
    try:
        os.chdir(order["cwd"])
        if order["umask"] is not None:
            os.umask(order["umask"])
        step = f"cannot write to {order['output']}"
        if streams.file:
            output = streams.file.open({files.MARKER: order["env"][files.MARKER]}, _ALL_SIGNALS)
        step = f"cannot run {order['program']}"
        if order["exec_cwd"]:
            os.chdir(order["exec_cwd"])
        descriptors = enumerate((streams.stdin, *(streams.spools or (output, output))))
        return run(order, {number: it for number, it in descriptors if it is not None})
    except OSError as error:
        is_missing = error.errno == errno.ENOENT and step.startswith("cannot run")
        cause = "program not found" if is_missing else error.strerror
        return {
            "cause": "returned" if error.errno in _NODE_FAULTS else "unstartable",
            "detail": f"{step[:400]}: {cause}",
            "exit_code": 127 if is_missing else 126,
        }
    except ValueError as error:  # A task's line was empty where a program should be named.
        return {"cause": "unstartable", "detail": f"{step[:400]}: {error}", "exit_code": 126}
    finally:
        if output is not None:
            os.close(output)


def _spawn(order: "Order", descriptors: dict[int, int]) -> int:
    os.putenv("PATH", order["env"].get("PATH", os.defpath))  # posix_spawnp searches ours.
    return os.posix_spawnp(
        order["argv"][0],
        order["argv"],
        order["env"],
        file_actions=[(os.POSIX_SPAWN_DUP2, it, number) for number, it in descriptors.items()],
        setsid=True,
        setsigdef=_ALL_SIGNALS,
    )


def _become(order: "Order", descriptors: dict[int, int]) -> "NoReturn":
    for number, descriptor in descriptors.items():
        os.dup2(descriptor, number)
    for number in _IGNORED_SIGNALS:
        _signal.signal(number, _signal.SIG_DFL)
    os.execve(_find(order["argv"][0], order["env"]), order["argv"], order["env"])


def _find(program: str, env: dict[str, str]) -> str:
    """A folder on the PATH that the job may not enter counts as one without the program."""
    if "/" in program:
        return program
    places = [os.path.join(folder, program) for folder in env.get("PATH", os.defpath).split(":")]
    for place in (there := list(filter(os.path.isfile, places))):
        if os.access(place, os.X_OK):
            return place
    raise OSError(code := errno.EACCES if there else errno.ENOENT, os.strerror(code))
