"""Finds candidates, and chooses what to time and what to promote. It uses no torch or clock."""
