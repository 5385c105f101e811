"""The suites of the attention forward pass."""
