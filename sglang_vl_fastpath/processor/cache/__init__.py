"""Keeps prepared images and videos in shared memory, by the content of their files."""
