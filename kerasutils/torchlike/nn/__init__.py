"""The part of `torch.nn` that has no state: `functional`. Keras's layers stand for its modules."""

from kerasutils.torchlike.nn import functional

__all__ = ["functional"]
