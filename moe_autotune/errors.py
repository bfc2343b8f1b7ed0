"""Failures that have a cause which an operator can act on."""


class AutotuneError(Exception):
    """The base of our errors. Its message is one line: the cause, and then any way to fix it."""

    def __init__(self, *args: object, fix: str = "") -> None:
        super().__init__(*args)
        self.cause, self.fix = super().__str__(), fix

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause


class SettingError(AutotuneError, ValueError):
    """A setting has a bad value. This stops the server's start."""


class CacheError(AutotuneError):
    """The cache cannot be read or written."""


class DamagedCacheError(CacheError):
    """The file begins as a cache does, but is cut short or has changed."""


class InputError(AutotuneError):
    """A file or an argument is not what the command needs."""


class UnsupportedError(AutotuneError):
    """An engine, device or layer cannot be tuned, and stays on stock."""


class CaptureError(AutotuneError):
    """A graph capture failed, so nothing more can be timed in this start."""


class DeviceLostError(AutotuneError):
    """The device faulted or hangs. This stops the start, as the process can no longer serve."""


class CandidateFaultError(DeviceLostError):
    """A candidate has cost the device. The crash journal has it, and nothing else is to blame."""


def describe(error: BaseException) -> str:
    """Returns the cause of an error, on one line."""
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, AutotuneError):
        return first_line
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
