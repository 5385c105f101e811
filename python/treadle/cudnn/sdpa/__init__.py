"""Attention as PyTorch operators, under the module names that cuDNN Frontend gives them."""
