"""The Triton driver. Its modules import torch and Triton."""
