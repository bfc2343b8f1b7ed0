"""What the engines' plugins have in common. Nothing here imports an engine."""
