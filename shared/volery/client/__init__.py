"""The Python clients. `asynchronous` implements the calls, and the other modules wrap it."""
