"""Runs PyTorch's modules and functions on tapeline's ops, with tapeline's tape as the backward pass.

`torch.compile(model, backend="tapeline")` and `tl.train(model=...)` import this package themselves.
"""

from .compiler import backend
from .crossing import UnsupportedError
from .functions import translated
from .module import Module

__all__ = ["Module", "UnsupportedError", "backend", "translated"]
