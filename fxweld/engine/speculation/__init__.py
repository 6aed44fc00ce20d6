"""Guesses several tokens, and checks them in one pass over the weights."""
