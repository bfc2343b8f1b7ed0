"""The parts of `start.py`, which makes one production start of an engine."""
