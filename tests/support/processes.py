import contextlib
import signal

import psutil


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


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
