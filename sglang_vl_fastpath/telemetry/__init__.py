"""The log and the Prometheus metrics, which every other folder may use."""
