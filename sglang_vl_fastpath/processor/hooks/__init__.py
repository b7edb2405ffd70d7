"""Puts the processor into SGLang. Only this folder knows the patcher.

`patches.py` and `fixes.py` are the records, and `upstream.py` says what the whole processor uses of SGLang.
`install.py` has SGLang choose our subclass, once `trial.py` has compared it with stock. `switching.py` tells
each request which patches are on. Each other file wraps functions that no subclass can reach: those of the
HTTP routes, of batches, of the tokenizer manager, of the transport, of M-RoPE and of an encoder server.
"""
