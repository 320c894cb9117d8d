"""The `deg` and `deg-compile` commands."""
