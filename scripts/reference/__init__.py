"""Generates the reference pages in `docs/` from the code, for `make reference`. See `files`."""
