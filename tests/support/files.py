"""What the tests of files share."""

import asyncio
import json
import os
import random
import signal
import zipfile
from pathlib import Path

from tests.support.waiting import eventually
from volery import VoleryError
from volery.files.link import StoreLink
from volery.messages import subjects
from volery.transport.bus import Bus
from volery.transport.home import SERVICE_CREDENTIAL, Credential


def lay_out(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def tree(folder):
    """Each file's bytes and each link's target, by path. An empty folder shows as None."""
    found = {}
    for top, folders, files in os.walk(folder):
        for path in (Path(top, name) for name in folders + files):
            name = str(path.relative_to(folder))
            if path.is_symlink():
                found[name] = os.readlink(path)
            elif path.is_file():
                found[name] = path.read_bytes()
            elif not os.listdir(path):
                found[name] = None
    return found


def write_wheel(folder, name, source, version="1.0"):
    """A package of one module, whose `main` is also a command."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def complete(client, job):
    status = client.wait(job)
    assert status.state == "completed", (status.reason, [c.data for c in client.logs(job)])
    return job


def shell(client, script, **fields):
    return client.submit(["sh", "-ec", script], **fields)


def refusal(call, *arguments, **options):
    """The error that the call raises, or None."""
    try:
        call(*arguments, **options)
    except VoleryError as error:
        return error
    return None


def stored(cluster, stream):
    """The state of one of the store's streams."""

    async def look():
        async with await Bus.connect(Credential.read(cluster.home / SERVICE_CREDENTIAL)) as bus:
            return (await bus.connection.jetstream(timeout=60).stream_info(stream)).state

    return asyncio.run(look())


def add_user(cluster, name):
    """Let a second user in, and return the credential file."""
    config = json.loads((path := cluster.home / "bus/server-1.conf").read_text())
    permissions = {
        "publish": {"allow": [subjects.api(name, ">")]},
        "subscribe": {"allow": [f"{subjects.inbox_prefix(name)}.>"]},
    }
    users = config["accounts"]["CLIENTS"]["users"]
    users.append({"user": name, "password": "secret", "permissions": permissions})
    path.write_text(json.dumps(config))
    cluster["bus"].process.children()[0].send_signal(signal.SIGHUP)
    credential = Credential(url=cluster.credential.url, user=name, password="secret")
    credential.write(file := cluster.folder / f"{name}.json")

    async def log_in():
        await (await Bus.connect(credential)).close()

    eventually(lambda: not refusal(asyncio.run, log_in()))
    return file


def noise(size):
    return random.Random(size).randbytes(size)


def through(credential, work, node=None):
    """Do `work` with a link to the store: a user's, or a node's."""

    async def main():
        async with await Bus.connect(credential) as bus:
            link = StoreLink.of_node(bus, 90, node) if node else StoreLink.of_user(bus, 90)
            return await work(link)

    return asyncio.run(main())


class Interrupted(Exception):
    pass


def interrupt_after(size):
    def progress(doing, done, _total):
        if doing in ("sending", "fetching") and done >= size:
            raise Interrupted

    return progress
