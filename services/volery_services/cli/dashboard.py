"""The command that logs in to the dashboard."""

import typer

app = typer.Typer()
