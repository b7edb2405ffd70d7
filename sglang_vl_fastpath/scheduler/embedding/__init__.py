"""Gets the embeddings of a prefill batch's media with as little work of the tower as possible.

An item's embedding has one row for each of its placeholder tokens. Read the files in this order:

1. `prefill.py` wraps SGLang's step, and calls the others.
2. `encode_once.py` and `frame_slices.py` encode a long item once, with the rows in `carry_over.py`.
3. `cache.py` keeps rows for later requests in `host_rows.py`, and `invalidation.py` drops them.
4. `byte_input.py` expands 8-bit pixels, and `known_rows.py` passes a client's own embeddings on.

`features.py` reads an item's pixels, `ranks.py` keeps the ranks in step, and `tower_work.py` counts.
"""
