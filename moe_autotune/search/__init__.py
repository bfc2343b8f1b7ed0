"""Chooses what to time and what to promote. Pure: no torch, no I/O and no clock."""
