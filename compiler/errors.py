"""The errors that deg raises on purpose."""


class Error(Exception):
    """The base of every error that deg raises on purpose."""


class SpecError(Error):
    """A mistake in a spec. The message gives the place, the cause and the mend."""


class ArgumentError(Error):
    """An argument that does not fit the kernel. Nothing has been written."""


class BackendError(Error):
    """A backend is missing, cannot do what was asked, or failed."""


class UnsupportedError(BackendError):
    """A working backend refuses a valid call, for want of a feature or because of a limit."""
