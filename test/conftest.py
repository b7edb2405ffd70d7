import os

# Tests choose their own setting; between them, everything is stock.
os.environ["SGLANG_VL_FASTPATH"] = "off"
