"""Chooses what to time and what to promote. It uses no torch, no I/O and no clock."""
