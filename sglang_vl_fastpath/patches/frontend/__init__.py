"""Patches of the HTTP process: checks, the event loop, video, pixels and transport."""
