"""The Triton kernels between a layer's matmuls."""
