"""The exceptions and the warning that tapeline raises."""


class Error(RuntimeError):
    """A call that cannot work, such as one with mismatched shapes. It is the base of tapeline's other errors."""


class InputError(Error, ValueError):
    """A wrong config, argument or input file."""


class SystemError(Error, OSError):
    """The machine failed: its disk, its memory, a device or another process."""


class DivergenceError(Error):
    """Training cannot go on, because its values are no longer finite."""


class TapelineWarning(UserWarning):
    """Something about the data or a result that the user should know."""
