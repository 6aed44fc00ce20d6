"""The kernels. They take tensors and scratch, and know nothing of graphs."""
