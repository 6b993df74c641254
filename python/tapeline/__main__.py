"""The `tapeline` command. It runs inside the interpreter, so that a config's plugins may be Python files."""

import signal
import sys

from . import _core


def main() -> int:
    """Runs the command line, and gives its exit status."""
    # The command answers signals itself, as it does without Python.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.main(["tapeline", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
