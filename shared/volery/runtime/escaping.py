"""Makes other people's text safe to show on a terminal."""


def printable(text: str) -> str:
    """With control characters spelled out, so that it can neither steer nor add a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
