"""Patches of the scheduler's process: encoding once, decode positions, padding and warm-up."""
