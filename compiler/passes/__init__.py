"""Passes that rewrite a program, or a kernel, for every backend."""
