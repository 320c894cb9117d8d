"""Triton: its tiles, its passes and its printer."""
