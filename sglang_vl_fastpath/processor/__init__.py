"""Our own processor for the HTTP process and for an encoder server. `pipeline.py` is a request's path."""
