"""The flow of a vision tower and its block loop, built on the ops."""
