"""The exceptions that Treadle raises."""


class Error(RuntimeError):
    """Base of everything Treadle raises. Raised as such when the driver or the compiler fails."""

    __module__ = "treadle"


class InvalidArgumentError(Error, ValueError):
    """The request is wrong. Nothing was launched or written."""

    __module__ = "treadle"


class UnsupportedError(Error):
    """The request is valid, but Treadle does not serve it. The message says what would work."""

    __module__ = "treadle"
