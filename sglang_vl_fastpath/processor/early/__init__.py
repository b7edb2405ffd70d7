"""Has the scheduler prefill the start of a prompt while the rest of its media is still being decoded.

The start goes to the scheduler as an early request, which generates nothing. The client's own request then
finds those tokens in the prefix cache. It brings all its media, so its answer is right if they are gone.

`stretches.py` cuts the work, `prefill.py` forms the early requests, and `link.py` sends them.
"""
