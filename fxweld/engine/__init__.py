"""`fxweld.compile`: traces a model above Dynamo, and runs its calls and its decode loop."""
