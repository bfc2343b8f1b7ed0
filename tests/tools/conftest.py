from tests.command import cache, run  # noqa: F401
