"""Decides which waiting task runs next, and on which nodes. Start at `placer.py`.

`queue` and `order` pick the task, `finder` and `fit` pick its nodes, and `reservations` keeps nodes
for a task that does not fit yet. `explanation` answers `why` and `plan` with the same code.
"""
