"""Lets a mutation wrap one method of the real code."""


def wrap(patch, owner, name, wrapper):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))
