"""Mending and finishing an ONNX graph, whichever converter wrote it."""
