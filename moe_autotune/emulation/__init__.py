"""What the engines' emulations on a CPU share. No server imports it."""
