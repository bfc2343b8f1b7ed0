"""What an operator does around a server: plan, tune ahead, and find out what is wrong."""
