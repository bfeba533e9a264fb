"""The log's facts and the state that they add up to. Read `facts.py`, then `fold.py`."""
