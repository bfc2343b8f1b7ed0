"""Failures that have a cause which an operator can act on."""


class AutotuneError(Exception):
    """Its message is one line that names the cause."""


class SettingError(AutotuneError, ValueError):
    """A bad setting. Stops the start."""


class CacheError(AutotuneError):
    """The cache cannot be read or written."""


class DamagedCacheError(CacheError):
    """The file's bytes are not those of a cache."""


class InputError(AutotuneError):
    """A file that cannot be read as what it should be."""


class UnsupportedError(AutotuneError):
    """An engine, device or layer that stays on stock."""


class CaptureError(AutotuneError):
    """A graph capture failed. Ends all tuning in this process."""


class DeviceLostError(AutotuneError):
    """The device faulted or hangs. Stops the start, as this process can no longer serve."""


def describe(error: BaseException) -> str:
    """The cause of an error, on one line."""
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, AutotuneError):
        return first_line
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
