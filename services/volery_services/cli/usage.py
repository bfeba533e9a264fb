"""The command that accounts for use, by user."""

import typer

app = typer.Typer()
