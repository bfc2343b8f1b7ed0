"""The `demo` command: starts a server on a tiny model, tunes, serves, and restarts it."""
