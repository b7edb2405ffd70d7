"""`bench`: compares two servers, or each op with stock. It starts in `main.py`."""
