"""Times each distinct fused site against its original nodes, on the GPU at hand."""
