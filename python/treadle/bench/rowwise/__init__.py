"""The suites of appending to a cache and of merging partial results."""
