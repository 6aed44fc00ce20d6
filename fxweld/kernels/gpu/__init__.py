"""The Triton templates, for CUDA and HIP. Only targets and tile choices import without Triton."""
