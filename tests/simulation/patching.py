"""Helps a mutation to change one method of the real code."""


def wrap(patch, owner, name, wrapper):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: wrapper(real, *args))
