"""The agent's end of one keeper: its folder, and the socket to it."""

import asyncio
import contextlib
import marshal
import os
import socket
from pathlib import Path
from typing import Any

from volery.sockets import short_path
from volery_services.agent.isolation.cgroups import Cgroup
from volery_services.agent.keeper import files
from volery_services.agent.pool import layout

Order = dict[str, Any]
"""Plain data for `marshal`, as `keeper.rank` reads it."""
Status = dict[str, Any]

_NEVER_BEGAN = {"pid": 0, "end": {"cause": "returned", "detail": "its agent died in launching it"}}


class Slot:
    def __init__(self, folder: Path, user: str | None = None) -> None:
        self.folder = folder
        self.user = user
        """The only one whose ranks it takes, if they are tenants."""
        self.keeper = 0
        """Its process, if that is known and has not been seen to die."""
        self.cgroup: Cgroup = {}
        self.order: Order | None = None
        self.is_reusable = False
        """False for an inherited keeper, which may be of an older release, and for a dead one."""
        self.task_listener: socket.socket | None = None
        self._is_inherited = False
        self._socket: socket.socket | None = None
        self._peeked: Status | None = None

    @property
    def ids(self) -> list[str]:
        """Of its order, and of the followers, until it is known which of them the keeper has."""
        return [it["id"] for it in (self.order, *self.order["followers"])] if self.order else []

    def is_alive(self) -> bool:
        """For an idle keeper. Drops any status that is left over from its last rank."""
        try:
            while self._socket and self._socket.recv(files.MESSAGE_BYTES):
                pass
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def listen(self) -> socket.socket:
        """Make the socket for a new keeper to inherit, and connect to it."""
        listener = _new_socket()
        try:
            with short_path(self.folder / files.SOCKET) as path:
                listener.bind(path)
                os.chmod(path, 0o600)
            listener.listen()
            self.connect()
        except OSError:
            listener.close()
            raise
        return listener

    def listen_for_tasks(self) -> None:
        """Take the place of an earlier agent's socket in one step, so a caller always finds one."""
        draft = self.folder / f"{layout.TASK_SOCKET}.draft"
        draft.unlink(missing_ok=True)
        with contextlib.ExitStack() as on_failure, short_path(draft) as path:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path)
            draft.chmod(0o600)
            if self.order and (ids := self.order["ids"]):
                os.chown(draft, *ids[:2])
            listener.listen()
            listener.setblocking(False)
            draft.replace(self.folder / layout.TASK_SOCKET)
            on_failure.pop_all()
        self.task_listener = listener

    def close(self) -> None:
        self.disconnect()
        if self.task_listener:
            self.task_listener.close()

    def connect(self) -> None:
        connection = _new_socket()
        try:
            with short_path(self.folder / files.SOCKET) as path:
                connection.connect(path)
        except OSError:
            connection.close()
            raise
        connection.setblocking(False)
        self._socket = connection

    def disconnect(self) -> None:
        """The keeper exits once it has nothing running."""
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._socket, self.is_reusable, self.keeper = None, False, 0

    def read_order(self) -> None:
        self._is_inherited = True
        with contextlib.suppress(OSError, EOFError, ValueError):
            self.order = marshal.loads((self.folder / files.ORDER).read_bytes())

    def run(self, order: Order, lease_until: float) -> None:
        order = {"followers": []} | order | {"cgroup": self.cgroup, "keeper": self.keeper}
        with open(f"{self.folder}/{files.ORDER}", "wb", opener=open_privately) as file:
            file.write(marshal.dumps(order, files.MARSHAL_VERSION))
        self.order = order
        self.send(files.RUN, lease_until)

    def send(self, verb: str, argument: float | str | tuple[int, str]) -> None:
        """A dead keeper shows in `next_status`, so a failure here needs no handling."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.send(marshal.dumps((verb, argument), files.MARSHAL_VERSION))

    async def peek_status(self) -> Status | None:
        self._peeked = await self.next_status()
        return self._peeked

    async def next_status(self) -> Status | None:
        """None when the keeper is gone and has left no word."""
        if peeked := self._peeked:
            self._peeked = None
            return peeked
        while self._socket:
            try:
                message = await asyncio.get_running_loop().sock_recv(
                    self._socket, files.MESSAGE_BYTES
                )
            except OSError:
                message = b""
            if not message:
                self.disconnect()
            elif self._is_about_our_order(status := marshal.loads(message)):
                return dict(status)
            elif self._is_inherited:
                return _NEVER_BEGAN
        try:
            status = marshal.loads((self.folder / files.END).read_bytes())
        except (OSError, EOFError, ValueError):
            return None
        return dict(status) if self._is_about_our_order(status) else _NEVER_BEGAN

    def _is_about_our_order(self, status: Status) -> bool:
        """A keeper that was never told to run the order still speaks of the one before."""
        return status.get("id") in self.ids


def open_privately(path: str, flags: int) -> int:
    """Other accounts may pass through a tenant's folder."""
    return os.open(path, flags, 0o600)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
