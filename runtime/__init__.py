"""Argument binding, dispatch, arrays, graphs and one driver a backend."""
