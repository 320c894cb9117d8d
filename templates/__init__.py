"""Jinja templates: the syntax of each target."""
