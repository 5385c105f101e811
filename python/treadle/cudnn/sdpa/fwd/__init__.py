"""Holds `torch_op`."""
