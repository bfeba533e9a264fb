"""The services of a Volery cluster, and the command line that runs them.

Services never import each other. docs/architecture.md says what each does, and
`cli.hosting.serving` starts them.
"""
