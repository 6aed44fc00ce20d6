"""The custom ops: for each, its schema, plain-torch reference, fake kernel and autograd."""
