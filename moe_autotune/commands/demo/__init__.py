"""The main job on a tiny model: start, tune, serve, restart on the cache."""
