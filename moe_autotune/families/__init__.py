"""Kernel families. Each owns a config space and says what is valid in it."""
