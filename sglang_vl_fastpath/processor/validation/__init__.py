"""Decides what gets a 400. SGLang answers a ValueError with one, and any other exception with a 500.

`errors.py` has the typed errors. `grids.py` checks plans and grids. `output.py` checks a request and its
result, with `items.py` and `positions.py`. `diagnosis.py` looks for the client's fault after any other
exception.
"""
