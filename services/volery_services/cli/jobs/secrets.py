"""`volery secret`, which stores the values that `--secret` gives to jobs."""

import getpass
import sys
from typing import Annotated

import typer

from volery import limits
from volery.errors import VoleryError
from volery.messages import verbs
from volery.messages.secrets import AboutSecret, ListSecrets, SetSecret
from volery.wire import build
from volery_services.cli.connection import ask
from volery_services.cli.terminal import JsonFlag, format_time, print_json, print_table, say

app = typer.Typer(help="Keep passwords and tokens for your jobs.", no_args_is_help=True)

SecretName = Annotated[str, typer.Argument(metavar="NAME")]

_SHORT_CHARACTERS = 8


@app.command("set", context_settings={"allow_extra_args": True})
def set_secret(context: typer.Context, name: SecretName) -> None:
    """Store a secret, or replace it. The value is standard input, less white space at its end."""
    if context.args:  # The parser's own error would print the value.
        raise VoleryError("invalid", "give the value on standard input, and not as an argument")
    build(AboutSecret, secret=name)
    value = getpass.getpass(f"{name}: ") if sys.stdin.isatty() else _read_value()
    ask(verbs.SET_SECRET, build(SetSecret, secret=name, value=value))
    if len(value) < _SHORT_CHARACTERS:
        say("the value is short, so masking it will hide the same text anywhere in a job's output")


@app.command("list")
def list_secrets(json: JsonFlag = False) -> None:
    """List the names of your secrets. Nothing shows their values."""
    found = ask(verbs.SECRETS, ListSecrets()).secrets
    if json:
        return print_json(found)
    note = "encrypted with another cluster's key; set it again"
    rows = ((it.name, format_time(it.set_at), "" if it.is_readable else note) for it in found)
    return print_table(("NAME", "SET", ""), rows)


@app.command()
def remove(name: SecretName) -> None:
    """Delete a secret. Tasks that need it fail from then on as they start."""
    ask(verbs.REMOVE_SECRET, build(AboutSecret, secret=name))


def _read_value() -> str:
    if len(data := sys.stdin.buffer.read(2 * limits.SECRET_BYTES)) == 2 * limits.SECRET_BYTES:
        raise VoleryError("too_large", f"a secret has up to {limits.SECRET_BYTES:,} bytes")
    try:
        return data.decode("utf-8-sig").rstrip()
    except UnicodeError:
        raise VoleryError("invalid", "the value is not UTF-8; store it as base64") from None
