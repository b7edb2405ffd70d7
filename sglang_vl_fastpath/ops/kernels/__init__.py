"""Kernel source. Imported only to compile; the ops check shapes and strides before they call it."""
