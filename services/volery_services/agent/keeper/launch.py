"""Defines the launch spec, and starts the program that it describes with the job's rights."""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import fcntl
import marshal
import os
import termios

from volery_services.agent.keeper import descriptors, landlock, protocol, rights, tree
from volery_services.agent.keeper.core import End
from volery_services.agent.keeper.mounts import Mounts
from volery_services.agent.keeper.output_file import OutputFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from dataclasses import dataclass
    from typing import Any, NoReturn, TypedDict

    from volery.masking import Masker
    from volery_services.agent.keeper.container import Plan

    class TaskFields(TypedDict):
        """The fields of a `LaunchSpec` that differ between the tasks of a launch batch."""

        id: str
        program: str
        argv: list[str]
        env: dict[str, str]
        output: str | None
        truncate: bool

else:

    def dataclass(cls):  # Importing the real one would triple the keeper's start-up time.
        cls.__init__ = lambda self, **fields: vars(self).update(fields)
        return cls


ResourceLimits = tuple[float, int, int]
"""The most CPUs, bytes of memory and processes that a rank may use. 0 means no limit."""

Streams = tuple[int | None, list[int], OutputFile | None]
"""The pipe for stdin, the pipes for stdout and stderr, and the file that replaces those two."""

_STORED_AS = {
    "sandbox": "walls",
    "batched": "followers",
    "reused_folders": "folders",
    "keeper_pid": "keeper",
}
_FIELD_OF = {stored: name for name, stored in _STORED_AS.items()}
_NODE_FAULTS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_ALL_SIGNALS = set(range(1, 32)) - {tree.SIGKILL, tree.SIGSTOP}
_IGNORED_SIGNALS = [n for n in _ALL_SIGNALS if _signal.getsignal(n) == _signal.SIG_IGN]
"""The signals that Python, `nohup` or `&` has made us ignore. An exec would not reset them."""

rulesets = landlock.RulesetCache()


@dataclass
class LaunchSpec:
    """Tells a keeper what to run and how. `launch.launch_specs` builds it for a rank.

    A new field needs a default, since a new agent reads the specs of an older one's keepers.
    """

    id: str
    program: str
    """What to call the program in the error message if it will not start."""
    argv: list[str]
    env: dict[str, str]
    cwd: str
    deadlines: dict[str, float]
    """The keyword arguments of `Deadlines`."""
    exec_cwd: str | None = None
    """The folder in which to execute the program, if that is not `cwd`."""
    umask: int | None = None
    stdin: bool = False
    pty: bool = False
    """Whether its three streams are a terminal, which becomes its controlling one."""
    output: str | None = None
    truncate: bool = False
    output_cap: int = 4096
    whole_output: bool = False
    secrets: "Sequence[str]" = ()
    """The variables in `env` whose values are masked in the output."""
    ids: rights.Ids | None = None
    sandbox: rights.Sandbox | None = None
    mounts: Mounts | None = None
    container: "Plan | None" = None
    limits: ResourceLimits = (0, 0, 0)
    warn_signal: int = 0
    leftover_s: float = 0
    """How long other processes may run on after the main one has exited."""
    stands_by: bool = False
    """Whether the program is the remote start server, and not the job's command."""
    abandon_after_s: float = 0
    dies_with_agent: bool = False
    batched: "Sequence[TaskFields]" = ()
    reused_folders: "Sequence[str]" = ()
    """The folders that must be empty before the next task of the batch may start."""
    record: str = ""
    """A rank's `LaunchRecord` as JSON, which only agents read. A helper command has none."""
    cgroup: "Any" = None
    keeper_pid: int = 0

    @staticmethod
    def read(folder: str) -> "LaunchSpec":
        with open(f"{folder}/{protocol.SPEC}", "rb") as file:
            stored = marshal.loads(file.read())
        return LaunchSpec(**{_FIELD_OF.get(name, name): value for name, value in stored.items()})

    def encode(self) -> bytes:
        names = (name for name in LaunchSpec.__annotations__ if name != "record" or self.record)
        stored = {_STORED_AS.get(name, name): getattr(self, name) for name in names}
        return marshal.dumps(stored, protocol.MARSHAL_VERSION)

    @property
    def task_ids(self) -> list[str]:
        return [self.id, *(task["id"] for task in self.batched)]

    def masker(self) -> "Masker | None":
        """Return a masker for one stream of output, or None if the job has no secrets."""
        if not self.secrets:
            return None
        from volery.masking import Masker  # Importing `volery` would slow every keeper's start.

        return Masker([self.env[name] for name in self.secrets])

    def changed(self, **changes: "Any") -> "LaunchSpec":
        return LaunchSpec(**vars(self) | changes)

    def for_task(self, index: int) -> "LaunchSpec":
        """Return the spec of one task of the launch batch, where 0 is this spec's own task."""
        own: Any = self.batched[index - 1] if index else {}
        fields = {**vars(self), **own, "env": self.env | own.get("env", {}), "batched": ()}
        return LaunchSpec(**fields)


def spawn(spec: LaunchSpec, streams: Streams) -> int | End:
    """Start the program with the keeper's own rights. Return its pid, or why it failed."""
    os.umask(own_umask := os.umask(0o077))
    try:
        return _start(spec, streams, _posix_spawn)
    finally:
        os.chdir("/")
        os.umask(own_umask)


def fork_confined(
    spec: LaunchSpec,
    streams: Streams,
    failure_pipe: int,
    prepare: "Callable[[], None] | None",
    enter: "Callable[[], None] | None" = None,
) -> int:
    """Fork, take on the job's rights and start the program. Return the child's pid at once.

    The child first calls `prepare`, which must give it the spec's mounts, and later `enter`,
    which must put it in the spec's container. It writes any failure to `failure_pipe`. We never
    wait for it, as the job can stop it.
    """
    for pipe in (streams[0], *streams[1]):
        if spec.ids and pipe is not None:
            os.fchown(pipe, *spec.ids[:2])  # Otherwise the job could not open /dev/stdout.
    sandbox = spec.sandbox
    ruleset = rulesets.ruleset_for(*sandbox) if sandbox and spec.mounts is None else None
    if pid := os.fork():
        return pid
    try:
        try:
            os.setsid()
            if spec.pty and streams[0] is not None:
                fcntl.ioctl(streams[0], termios.TIOCSCTTY, 0)
            if prepare:
                prepare()
            if spec.mounts is not None:  # Landlock's rules must name the folders that the job sees.
                ruleset = landlock.RulesetCache().ruleset_for(*sandbox) if sandbox else None
            rights.drop_in_process(spec.ids, None if enter else ruleset)
            if enter:
                outcome = _start_in_container(spec, streams, ruleset, enter)
            else:
                outcome = _start(spec, streams, _exec)
        except OSError as error:
            outcome = failure("cannot take on the job's rights", error, is_node_fault=True)
        os.write(failure_pipe, marshal.dumps(outcome, protocol.MARSHAL_VERSION))
    finally:
        os._exit(126)


def reported_failure(failure_pipe: int) -> End | None:
    """Return the failure that a forked child reported instead of executing the program."""
    try:
        return dict(marshal.loads(os.read(failure_pipe, 4096)))
    except BlockingIOError:
        return None


def failure(step: str, error: OSError, *, is_node_fault: bool) -> End:
    """Return the end of a rank that could not start. The node's faults are not charged to it."""
    cause = "returned" if is_node_fault else "unstartable"
    detail = f"{step[:400]}: {error.strerror}"
    return {"cause": cause, "detail": detail, "exit_code": 126, "errno": error.errno}


def _start(
    spec: LaunchSpec, streams: Streams, run: "Callable[[LaunchSpec, dict[int, int]], int]"
) -> int | End:
    stdin, spools, file = streams
    step, output, is_executing = f"cannot start in {spec.cwd}", None, False
    try:
        os.chdir(spec.cwd)
        if spec.umask is not None:
            os.umask(spec.umask)
        step = f"cannot write to {spec.output}"
        if file:
            output = file.open({protocol.MARKER: spec.env[protocol.MARKER]}, _ALL_SIGNALS)
        step, is_executing = f"cannot run {spec.program}", True
        if spec.exec_cwd:
            os.chdir(spec.exec_cwd)
        numbered = enumerate((stdin, *(spools or (output, output))))
        return run(spec, {number: it for number, it in numbered if it is not None})
    except OSError as error:
        end = failure(step, error, is_node_fault=error.errno in _NODE_FAULTS)
        if is_executing and error.errno == errno.ENOENT:
            end |= {"detail": f"{step[:400]}: program not found", "exit_code": 127}
        return end
    except ValueError as error:  # A task's line was empty where a program should be named.
        return {"cause": "unstartable", "detail": f"{step[:400]}: {error}", "exit_code": 126}
    finally:
        if output is not None:
            os.close(output)


def _start_in_container(
    spec: LaunchSpec, streams: Streams, ruleset: int | None, enter: "Callable[[], None]"
) -> int | End:
    """Enter the container and start the program.

    Landlock forbids mounts, so it comes last. By then the mounts hide what its rules on the node
    would, and it is needed only to keep the job from signalling and tracing other processes.
    """
    stdin, spools, file = streams
    step = f"cannot write to {spec.output}"
    try:
        spools = [_open_on_node(spec, file, ruleset)] * 2 if file else spools
        step = "cannot enter its image"
        enter()
        if ruleset is not None:
            landlock.confine(landlock.RulesetCache().ruleset_for([], [], ["/"]))
    except OSError as error:
        return failure(step, error, is_node_fault=error.errno in _NODE_FAULTS)
    return _start(spec, (stdin, spools, None), _exec)


def _open_on_node(spec: LaunchSpec, file: OutputFile, ruleset: int | None) -> int:
    """Open the output file in a child, which can take on the sandbox that we cannot have yet."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    if not (child := os.fork()):
        try:
            rights.drop_in_process(None, ruleset)
            scratch = spec.container and spec.container["scratch"]
            start = scratch[0] if scratch else spec.cwd
            os.chdir("/" if os.path.isabs(spec.output or "") else start)
            if spec.umask is not None:
                os.umask(spec.umask)
            output = file.open({protocol.MARKER: spec.env[protocol.MARKER]}, _ALL_SIGNALS)
            descriptors.send(theirs, b"\0", [output])
        except OSError as error:
            theirs.send(bytes([error.errno or errno.EIO]))
        finally:
            os._exit(0)
    theirs.close()
    reply, passed = descriptors.receive(ours, 1)
    os.waitpid(child, 0)
    if not passed:
        raise OSError(code := reply[0] if reply else errno.EINTR, os.strerror(code))
    return passed[0]


def _posix_spawn(spec: LaunchSpec, streams: dict[int, int]) -> int:
    os.putenv("PATH", spec.env.get("PATH", os.defpath))  # posix_spawnp searches our own PATH.
    actions = [(os.POSIX_SPAWN_DUP2, it, number) for number, it in streams.items()]
    return os.posix_spawnp(
        spec.argv[0], spec.argv, spec.env, file_actions=actions, setsid=True, setsigdef=_ALL_SIGNALS
    )


def _exec(spec: LaunchSpec, streams: dict[int, int]) -> "NoReturn":
    for number, descriptor in streams.items():
        os.dup2(descriptor, number)
    for number in _IGNORED_SIGNALS:
        _signal.signal(number, _signal.SIG_DFL)
    os.execve(_find(spec.argv[0], spec.env), spec.argv, spec.env)


def _find(program: str, env: dict[str, str]) -> str:
    """Search PATH for the program, skipping the folders that the job may not enter."""
    if "/" in program:
        return program
    places = [os.path.join(folder, program) for folder in env.get("PATH", os.defpath).split(":")]
    for place in (there := list(filter(os.path.isfile, places))):
        if os.access(place, os.X_OK):
            return place
    raise OSError(code := errno.EACCES if there else errno.ENOENT, os.strerror(code))
