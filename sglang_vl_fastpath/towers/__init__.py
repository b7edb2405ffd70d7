"""Patches of the vision towers: the shared adapter, and a file for each family."""
