"""What happens while a server starts. `start.py` has the steps in order."""
