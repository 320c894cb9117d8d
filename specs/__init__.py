"""The kernel library: `.deg` files, which `deg.ops` loads."""
