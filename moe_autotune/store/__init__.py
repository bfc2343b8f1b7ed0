"""The shared cache file and the crash journal beside it."""
