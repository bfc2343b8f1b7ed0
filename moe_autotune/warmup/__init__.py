"""What happens while a server starts. `steps` has it in order."""
