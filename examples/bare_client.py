"""Submit a job and follow it with nats-py alone.

python examples/bare_client.py "$VOLERY_HOME/client.json" echo hello
"""

import asyncio
import base64
import json
import ssl
import sys
import uuid
from pathlib import Path

import nats


async def main(credential: dict[str, str], command: list[str]) -> int:
    user, ca = credential["user"], credential.get("ca")
    bus = await nats.connect(
        credential["url"].split(","),
        user=user,
        password=credential["password"],
        tls=ssl.create_default_context(cadata=ca) if ca else None,
        inbox_prefix=f"_INBOX_{user}",  # With the default inbox, no reply would be let through.
    )

    async def ask(verb: str, **request: object) -> dict:
        subject, payload = f"volery.api.{user}.{verb}", json.dumps(request).encode()
        for _ in range(20):
            try:
                reply = json.loads((await bus.request(subject, payload, timeout=2)).data)
            except TimeoutError:
                continue  # A scheduler may be taking over. The key makes a second submit safe.
            if "error" not in reply:
                return reply
            if reply["error"]["code"] != "unavailable":
                sys.exit(reply["error"]["message"])
            await asyncio.sleep(1)
        sys.exit(f"nobody answered `{verb}`")

    async def show(event: nats.aio.msg.Msg) -> None:
        if event.reply == "volery.notice":  # Without this mark, another user may have sent it.
            print(event.subject, file=sys.stderr)

    await bus.subscribe("volery.event.>", cb=show)
    job = (await ask("submit", command=command, key=str(uuid.uuid4())))["id"]

    # Events may be missed, so the output and the result are asked for.
    page = {"cursor": {"task": 0}}
    while page["cursor"]:
        page = await ask("logs", id=job, follow=True, wait_s=1, cursor=page["cursor"])
        sys.stdout.buffer.writelines(base64.b64decode(chunk["data"]) for chunk in page["chunks"])
    status = await ask("status", id=job)
    await bus.drain()
    return 0 if status["state"] == "completed" else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2:])))
