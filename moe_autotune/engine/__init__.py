"""What an engine's plugin implements or builds on. Nothing here imports an engine."""
