"""The token counts and routing that a server sees, and what to tune for them."""
