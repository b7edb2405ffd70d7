"""`inspect`: what the model would see of some files, as stock and under the setting.

`__main__.py` is the command. `files.py` finds the files, `views.py` runs the processor on each, `report.py`
prints the result, and `picture.py` draws it.
"""
