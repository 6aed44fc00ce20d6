"""`fxweld bench --survey`: the most that a short time on one machine can show."""
