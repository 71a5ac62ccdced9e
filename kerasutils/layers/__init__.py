"""Layers that branch and reshape, and work the same eagerly, compiled, saved and exported."""

from kerasutils.layers._add_loss import AddLoss
from kerasutils.layers._cond import Cond
from kerasutils.layers._graph import GraphAttention, GraphConv
from kerasutils.layers._mixtures import MixtureOfExperts, StackedExperts
from kerasutils.layers._repeat import Repeat
from kerasutils.layers._route import Route
from kerasutils.layers._skipping import StochasticDepth, WarmupGate
from kerasutils.layers._windowed import Windowed

__all__ = [
    "AddLoss",
    "Cond",
    "GraphAttention",
    "GraphConv",
    "MixtureOfExperts",
    "Repeat",
    "Route",
    "StackedExperts",
    "StochasticDepth",
    "WarmupGate",
    "Windowed",
]
