"""For each ATen op that is not taken apart, a function of tapeline's tensors with the op's own arguments."""

from . import creation, indexing, layers, pointwise, reductions
from .table import RULES, Rule

__all__ = ["RULES", "Rule", "creation", "indexing", "layers", "pointwise", "reductions"]
