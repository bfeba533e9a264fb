"""Puts a rank's processes into a container, which bubblewrap builds without any privilege.

bubblewrap only makes the user and mount namespaces, and exits. The job's program then joins them
and is executed by the keeper's own child, as it is without an image. So no process stands between
the keeper and the program, and signals, exit codes and terminals need no forwarding.
"""

import _socket
import ctypes
import errno
import os
import time

from volery_services.agent.keeper import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Plan(TypedDict):
        """Describes a container. `launch.containers` builds it."""

        bwrap: str
        root: str
        """The unpacked image. What the job writes over it is kept in memory."""
        mounts: list[tuple[str, str, str]]
        """An option of bubblewrap, a path on the node or "", and a path in the container."""
        hidden: list[str]
        """The node's folders that no mount with the option `CHECKED` may reveal."""
        links: dict[str, str]
        additions: dict[str, str]
        """Text to append to files in the container, which are created executable if missing."""
        scratch: tuple[str, str, tuple[str, str] | None] | None
        """The scratch folder, the WORKDIR at which it appears, and how to overlay it there.

        The last is the image's own folder and a work folder beside the scratch folder, or None if
        the image has no files there.
        """
        watched: str
        """A start folder that is not kept, so that the user must be told of new files, or ""."""


CHECKED = "-fd"
"""The suffix of `--bind-fd` and `--ro-bind-fd`, whose source we open and check first."""
OPTIONAL = "-try"

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_NOSUID, _NODEV, _NOEXEC, _BIND = 2, 4, 8, 4096
_DETACH = 2
_LOWER, _UPPER_PARENT = "/dev/.lower", "/dev/.upper"
"""Where an overlay's parts are until it is mounted. No link of an image can be in /dev."""
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE
_NO_PROGRAM = "/dev/null"
_MESSAGE_BYTES = 4096
_SEARCHED_FILES = 20_000

_libc = ctypes.CDLL(None, use_errno=True)


class Container:
    """A rank's container, which later commands can join. Its methods need the job's own uid.

    The process that makes it leaves its handles in a socket, before any of the job's code runs.
    """

    def __init__(self, plan: "Plan", terminal: int | None = None) -> None:
        self._plan = plan.copy()
        if terminal is not None:  # Programs such as `tty` look for their terminal in /dev.
            console = ("--dev-bind", os.ttyname(terminal), "/dev/console")
            self._plan["mounts"] = [*plan["mounts"], console]
        self._sender, self._holder = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)

    def make(self) -> None:
        """Build the container and move this process into it, or raise `OSError`."""
        handles = _build(self._plan)
        _enter(handles)
        # bubblewrap's own `--dev` would do this from a namespace in which the job's uid is 0.
        options = b"newinstance,ptmxmode=0666,mode=620"
        flags = ctypes.c_ulong(_NOSUID | _NOEXEC)
        _check(_libc.mount(b"devpts", b"/dev/pts", b"devpts", flags, options))
        if (scratch := self._plan["scratch"]) and scratch[2]:
            _overlay(scratch[0], scratch[1], scratch[2][1])
        _furnish(self._plan)
        watched = [os.open(path, os.O_RDONLY)] if (path := self._plan["watched"]) else []
        now = time.clock_gettime_ns(_CLOCK_OF_FILES)
        descriptors.send(self._sender, b"%d" % now, handles + watched)

    def join(self) -> None:
        _enter(descriptors.receive(self._holder, 1, _socket.MSG_PEEK)[1][:2])

    def lost_file(self) -> str | None:
        """Return a file that the ended rank has written in its watched folder, if there is one."""
        handles: list[int] = []
        try:
            began, handles = descriptors.receive(self._holder, _MESSAGE_BYTES, _socket.MSG_DONTWAIT)
            for folder in handles[2:]:
                if name := _written_since(int(began), folder):
                    return os.path.normpath(f"{self._plan['watched']}/{name}")
        except (OSError, RecursionError):
            pass  # The container was never made, or the job's folders are closed or too deep.
        finally:
            for handle in handles:
                os.close(handle)
        return None

    def fileno(self) -> int:
        """Return the descriptor that `join` needs."""
        return self._holder.fileno()

    def close(self) -> None:
        self._sender.close()
        self._holder.close()


def _overlay(scratch: str, workdir: str, work: str) -> None:
    """Lay the scratch folder over the image's files.

    bubblewrap cannot ask for `volatile`, without which each task's end would sync the whole disk.
    """
    upper, work = (f"{_UPPER_PARENT}/{os.path.basename(it)}" for it in (scratch, work))
    options = f"lowerdir={_LOWER},upperdir={upper},workdir={work},userxattr,volatile".encode()
    target, flags = os.fsencode(workdir), ctypes.c_ulong(_NOSUID | _NODEV)
    _check(_libc.mount(b"overlay", target, b"overlay", flags, options))
    for path in (_LOWER, _UPPER_PARENT):
        _check(_libc.umount2(path.encode(), _DETACH))
        os.rmdir(path)
    # An overlay does not notice what is written to its upper folder by another path.
    _check(_libc.mount(target, os.fsencode(scratch), None, ctypes.c_ulong(_BIND), None))


def _written_since(time_ns: int, top: int) -> str | None:
    """Return a file below the folder that has changed, leaving out caches and other mounts."""
    device, left = os.fstat(top).st_dev, _SEARCHED_FILES
    for path, folders, files, handle in os.fwalk(dir_fd=top):
        if os.fstat(handle).st_dev != device:
            folders.clear()
            continue
        folders[:] = [it for it in folders if it != "__pycache__" and not it.startswith(".")]
        for name in (it for it in files if not it.startswith(".")):
            if os.lstat(name, dir_fd=handle).st_ctime_ns >= time_ns:
                return f"{path}/{name}"
        if (left := left - len(files) - 1) < 0:  # The keeper has its deadlines to watch.
            break
    return None


def _build(plan: "Plan") -> list[int]:
    """Have bubblewrap make the namespaces, and return handles to them.

    It has to be given a program, so it gets one that fails. The sign of success is instead that it
    has read from `--block-fd`, which is its last step before it starts the program.
    """
    (info, tell), (wait, release), (errors, complain) = os.pipe(), os.pipe(), os.pipe()
    for descriptor in (tell, wait):
        os.set_inheritable(descriptor, True)
    opened = [tell, complain]
    argv = [plan["bwrap"], "--unshare-user", "--info-fd", str(tell), "--block-fd", str(wait)]
    argv += ["--overlay-src", plan["root"], "--tmp-overlay", "/", *_mounts(plan, opened)]
    actions = [(os.POSIX_SPAWN_DUP2, complain, 2)]
    pid = os.posix_spawn(argv[0], [*argv, "--", _NO_PROGRAM], {}, file_actions=actions)
    for descriptor in opened:
        os.close(descriptor)
    handles = _namespaces_in(_read_until(info, b"}"))
    os.write(release, b"\0")
    os.close(release)
    message = _read_until(errors, b"\0").decode(errors="replace")
    os.waitpid(pid, 0)
    is_unread = os.read(wait, 1)
    for descriptor in (info, wait, errors):
        os.close(descriptor)
    if is_unread or not handles:
        raise OSError(errno.EINVAL, " ".join(message.split())[:300] or "bubblewrap was killed")
    return handles


def _mounts(plan: "Plan", opened: list[int]) -> list[str]:
    """Return bubblewrap's arguments for the mounts, and add what they refer to to `opened`."""
    arguments = []
    for option, source, target in plan["mounts"]:
        if (plain := option.removesuffix(OPTIONAL)).endswith(CHECKED):
            try:
                opened.append(_open_unless_hidden(source, plan["hidden"]))
            except OSError as error:
                if option != plain:
                    continue
                raise OSError(error.errno, f"{source:.200}: {error.strerror}") from None
            arguments += [plain, str(opened[-1]), target]
        else:
            arguments += [option, source, target] if source else [option, target]
    if plan["scratch"]:
        scratch, workdir, overlay = plan["scratch"]
        if overlay:
            arguments += ["--ro-bind", overlay[0], _LOWER, "--dir", workdir]
            arguments += ["--bind", os.path.dirname(scratch), _UPPER_PARENT]
        else:
            arguments += ["--bind", scratch, workdir]
    return arguments


def _open_unless_hidden(path: str, hidden: list[str]) -> int:
    """Open a path for mounting. What is checked is what was opened, so a link cannot be swapped."""
    handle = os.open(path, os.O_PATH)
    real = os.readlink(f"/proc/self/fd/{handle}").rstrip("/") + "/"
    if any(real.startswith(f"{it}/") or f"{it}/".startswith(real) for it in hidden):
        os.close(handle)
        raise OSError(errno.EACCES, "it would reveal files that the node hides from jobs")
    os.set_inheritable(handle, True)
    return handle


def _namespaces_in(info: bytes) -> list[int]:
    """Open the namespaces of the child that bubblewrap has reported, unless it has failed."""
    try:
        pid = int(info.partition(b'"child-pid":')[2].replace(b",", b" ").split()[0])
        return [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]
    except (IndexError, OSError):
        return []


def _read_until(descriptor: int, last: bytes) -> bytes:
    text = b""
    while last not in text and (more := os.read(descriptor, _MESSAGE_BYTES)):
        text += more
    return text


def _enter(handles: list[int]) -> None:
    for handle, kind in zip(handles, (_CLONE_NEWUSER, _CLONE_NEWNS), strict=True):
        _check(_libc.setns(handle, kind))


def _furnish(plan: "Plan") -> None:
    """Make the links and files from inside, where an image's links cannot lead to the node's."""
    for path, target in plan["links"].items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.lexists(path):
            os.unlink(path)
        os.symlink(target, path)
    for path, text in plan["additions"].items():
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o755)
        except OSError:  # An odd /etc/passwd is no reason to refuse an image.
            continue
        is_ended = not (size := os.fstat(file).st_size) or os.pread(file, 1, size - 1) == b"\n"
        os.write(file, os.fsencode(text if is_ended else f"\n{text}"))
        os.close(file)


def _check(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
