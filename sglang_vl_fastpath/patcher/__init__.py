"""The patch mechanism: declare, match, apply, revert, reach child processes. It knows no model."""
