"""The suites of attention."""
