"""Opens and writes the checkpoint formats of other projects. We have none of our own."""
