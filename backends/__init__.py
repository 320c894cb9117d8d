"""From tile kernels to Triton, WGSL, GLSL and SPIR-V, and the choice of tiles for a device."""
