"""The parts of a backend, written on `keras.ops`.

They are the interface that each framework overrides, and serve as they are for any other backend.
"""
