"""`verify`: the comparisons of each patch with stock, on this machine."""
