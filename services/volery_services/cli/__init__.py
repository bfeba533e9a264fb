"""The `volery` command. Start with `main`, which gathers the commands of the sub-packages.

Every command's module is imported at each start, so a command imports what is slow to load inside
its function. A command's docstring is its `--help`.
"""
