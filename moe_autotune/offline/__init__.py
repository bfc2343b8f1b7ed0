"""Builds an engine's MoE layers without a server, for `tune` and `doctor`."""
