"""The patches of the scheduler's process.

`records.py` lists them, and `upstream.py` says what they use of SGLang. `embedding/` has all that concerns
the tower's output. Each other file is one patch: the positions of a decode step, the pad values in a prompt,
the limit on positions, the salt of an embedding request, the early prefill, the warm-up, and the message
by which a scheduler reports that it is ready.
"""
