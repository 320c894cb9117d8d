"""What a build ships beside its kernels: the manifest, and each host's module."""
