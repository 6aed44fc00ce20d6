"""What all Triton kernels share: the targets, their matrix instructions, and launch options."""
