"""HSTU, as cuDNN Frontend spells it."""
