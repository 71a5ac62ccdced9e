"""Loops on torch, which has none to trace."""
