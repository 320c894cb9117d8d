"""A second spelling of an attention kernel for Hopper, in Gluon, where warps have roles and layouts are explicit."""
