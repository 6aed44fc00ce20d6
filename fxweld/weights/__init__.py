"""What fxweld knows about weights outside a graph."""
