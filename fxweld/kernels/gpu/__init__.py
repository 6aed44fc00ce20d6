"""The Triton templates, for CUDA and HIP. Only `targets` and `tiles` import without Triton."""
