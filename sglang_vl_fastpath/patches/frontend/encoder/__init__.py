"""An `--encoder-only` server prepares media by a way of its own. These give that way the same stages."""
