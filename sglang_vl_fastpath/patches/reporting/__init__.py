"""What a server's process says about itself: its summary, its metrics, and its refusal under `strict`."""
