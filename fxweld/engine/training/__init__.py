"""Calls that need gradients: a program for each distinct layer, and a head that waits for its loss.

The model's own Python runs between them, and autograd records all that runs. So trainers, hooks,
checkpointing and FSDP find what they find in eager.
"""
