"""Walks an operator's arguments. Torch's own helpers for that take a third of the pretend GPU's time."""


def replaced(kind, change, value):
    """`value`, with `change` applied to each instance of `kind` in its tuples, lists and dicts."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(kind, change, one) for one in value])
    if type(value) is dict:
        return {name: replaced(kind, change, one) for name, one in value.items()}
    return value
