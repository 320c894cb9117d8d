"""Schedules: each turns stores of the index IR into a tile kernel."""
