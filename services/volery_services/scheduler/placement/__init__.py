"""Decides which waiting task runs next, and on which nodes. Start at `placer.py`.

`queue` and `order` pick the task. `finder` looks for nodes that `fit`, and `preference` chooses
among them. `reservations` keeps nodes for a task that does not fit yet, and `explanation` answers
`why` and `plan` with the same code.
"""
