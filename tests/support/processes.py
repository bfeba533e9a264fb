import contextlib
import re
import signal
from pathlib import Path

import psutil


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_stopped(pid):
    """Or bound to be: a shell that is caught in a vfork stays in D while its child is stopped."""
    status = dict(re.findall(r"(\w+):\t(\w+)", Path(f"/proc/{pid}/status").read_text()))
    stop_is_pending = int(status["ShdPnd"], 16) >> (signal.SIGSTOP - 1) & 1
    return status["State"] == "T" or (status["State"] == "D" and bool(stop_is_pending))


def descendants_mentioning(text):
    """Our own descendants that have `text` in their arguments or environment."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(text in word for word in (*process.cmdline(), *process.environ().values())):
                found.append(process)
    return found


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_all(find):
    """Kill what `find` lists, until it lists nothing."""
    while processes := find():
        send(processes, signal.SIGKILL)
        psutil.wait_procs(processes, timeout=0.05)
