"""Measuring on live layers: inputs, timers, compiler processes and the output check."""
