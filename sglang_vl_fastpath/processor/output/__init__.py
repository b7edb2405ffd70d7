"""Turns prepared images and videos into SGLang's items, and into the result that it sends to the scheduler.

`identity.py` says which items there are and how each is hashed. `finish.py` carries that out, and puts new
items into the cache. `items.py` then builds SGLang's own objects.
"""
