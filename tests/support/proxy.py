"""A TCP proxy on loopback whose link can be cut."""

import contextlib
import socket
import threading


class Proxy:
    """While cut it swallows everything and closes nothing, as a pulled cable would."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._is_cut = False
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.heal()

    def cut(self):
        self._is_cut = True

    def heal(self):
        """The old connections have lost bytes, so they are reset."""
        old, self._sockets = self._sockets, []
        for end in old:
            _close(end)
        self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets.append(near)
                if not self._is_cut:
                    self._link(near)

    def _link(self, near):
        try:
            far = socket.create_connection(self._target)
        except OSError:
            return _close(near)
        self._sockets.append(far)
        for source, sink in ((near, far), (far, near)):
            with contextlib.suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()
        return None

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self._is_cut:
                    sink.sendall(data)
        if not self._is_cut:
            _close(sink)


def _close(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
