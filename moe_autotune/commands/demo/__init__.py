"""The `demo` command: starts a server on a model, tunes, serves, and restarts it."""
