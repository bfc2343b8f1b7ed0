"""The live bench: inputs, timers, compilation and the output check."""
