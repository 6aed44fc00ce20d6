"""The pointwise kernels between the matmuls of the chunked ops."""
