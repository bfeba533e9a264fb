"""The `volery` command."""
