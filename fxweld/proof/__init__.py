"""The evidence that the ops are right, and safe to replay, on any target."""
