"""deg inside PyTorch and transformers."""
