"""Layers that branch and reshape, and work the same eagerly, compiled, saved and exported."""

from kerasutils.layers._add_loss import AddLoss
from kerasutils.layers._cond import Cond
from kerasutils.layers._graph_attention import GraphAttention
from kerasutils.layers._graph_conv import GraphConv
from kerasutils.layers._mixture_of_experts import MixtureOfExperts
from kerasutils.layers._repeat import Repeat
from kerasutils.layers._route import Route
from kerasutils.layers._stacked_experts import StackedExperts
from kerasutils.layers._stochastic_depth import StochasticDepth
from kerasutils.layers._warmup_gate import WarmupGate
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
