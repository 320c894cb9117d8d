"""The WebGPU driver, on wgpu."""
