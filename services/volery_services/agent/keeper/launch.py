"""Starts a rank's program, with the job's rights from the first path that the job names."""

import _signal  # type: ignore[import-not-found]
import errno
import marshal
import os

from volery_services.agent.keeper import files, landlock, rights, tree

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

_rules = landlock.Rules()


def directly(order: "Order", inlets: list[int]) -> int | Failure:
    """With our own rights, which spares a fork."""
    try:
        return _start(order, inlets, _spawn)
    finally:
        os.chdir("/")


def confined(order: "Order", inlets: list[int], complaints: int) -> int:
    """A failure is left in `complaints`. We never wait for it: the job can stop our child."""
    for inlet in inlets if order["ids"] else ():
        os.fchown(inlet, *order["ids"][:2])  # Or it could not open /dev/stdout.
    ruleset = _rules.ruleset_for(*order["walls"]) if order["walls"] else None
    if pid := os.fork():
        return pid
    try:
        try:
            os.setsid()
            rights.take_in_process(order["ids"], ruleset)
            outcome = _start(order, inlets, _become)
        except OSError as error:
            outcome = node_fault("cannot take on the job's rights", error)
        os.write(complaints, marshal.dumps(outcome, files.MARSHAL_VERSION))
    finally:
        os._exit(126)


def node_fault(step: str, error: OSError) -> Failure:
    return {"cause": "returned", "detail": f"{step}: {error.strerror}", "exit_code": 126}


def _start(
    order: "Order", inlets: list[int], run: "Callable[[Order, list[int]], int]"
) -> int | Failure:
    step = f"cannot start in {order['cwd']}"
    try:
        os.chdir(order["cwd"])
        step = f"cannot write to {order['output']}"
        outputs = [_open_output(order)] * 2 if order["output"] else inlets
        step = f"cannot run {order['program']}"
        try:
            return run(order, outputs)
        finally:
            if order["output"]:
                os.close(outputs[0])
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


def _open_output(order: "Order") -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK  # A FIFO must not block.
    file = os.open(order["output"], flags | (os.O_TRUNC if order["truncate"] else 0), 0o666)
    os.set_blocking(file, True)
    return file


def _spawn(order: "Order", outputs: list[int]) -> int:
    os.putenv("PATH", order["env"].get("PATH", os.defpath))  # posix_spawnp searches ours.
    return os.posix_spawnp(
        order["argv"][0],
        order["argv"],
        order["env"],
        file_actions=[(os.POSIX_SPAWN_DUP2, fd, n + 1) for n, fd in enumerate(outputs)],
        setsid=True,
        setsigdef=_ALL_SIGNALS,
    )


def _become(order: "Order", outputs: list[int]) -> "NoReturn":
    for number, output in enumerate(outputs, start=1):
        os.dup2(output, number)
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
