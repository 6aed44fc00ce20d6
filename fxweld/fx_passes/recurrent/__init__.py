"""One token of a recurrent layer. Each pattern ends in a `copy_` to the layer's state."""
