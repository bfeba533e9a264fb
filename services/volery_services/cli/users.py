"""The commands that add and revoke users and nodes."""

import typer

app = typer.Typer()
