"""deg: one spec, fast and batch-invariant kernels on Triton, Vulkan and WebGPU."""
