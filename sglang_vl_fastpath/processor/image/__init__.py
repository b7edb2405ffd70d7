"""Probes, sizes and decodes an image.

Read `decode.py` first, which has the pipeline's two steps, and then `sizing.py`, which makes the plan.
`metadata.py` reads a file's header, `pages.py` splits a TIFF, and `alpha.py` chooses a background.
`png.py` and `pillow.py` are quicker ways to do what Pillow does.
"""
