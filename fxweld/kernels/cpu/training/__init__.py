"""The kernels of the chunked ops, which Python calls step by step."""
