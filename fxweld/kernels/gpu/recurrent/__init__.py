"""The Triton kernels of a recurrent layer's step."""
