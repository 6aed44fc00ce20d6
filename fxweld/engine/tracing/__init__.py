"""Runs a model's forward on fake tensors with symbolic sizes, and makes a `Program` of it."""
