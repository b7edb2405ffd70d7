"""The threads on which a request's steps run, and the memory that its videos may hold.

`pools.py` has the threads, `admission.py` makes videos wait for memory, and `stopwatch.py` times the work.
"""
