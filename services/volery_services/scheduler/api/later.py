"""The type of what a handler returns."""

from collections.abc import Callable

from volery.wire import Message

Later = Callable[[], Message]
"""A reply that is worked out after placement has run, so that it shows the request's effect."""
