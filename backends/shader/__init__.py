"""WGSL and GLSL: their tiles, their passes, the ways of doing a `dot`, the dialects and the printer."""
