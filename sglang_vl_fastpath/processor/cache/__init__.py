"""Keeps prepared images and videos in shared memory, by the content of their files.

Read `cache.py` first, which is what a request sees. `store.py` holds the files, in a folder from
`folders.py`, and `eviction.py` says which go next. `miss_reasons.py` explains the misses, and `lifetime.py`
opens and expires the cache. `shm.py` makes the segments that go to the scheduler, and `reaper.py` cleans up
after a kill.
"""
