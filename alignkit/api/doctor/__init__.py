"""`alignkit doctor`: check this machine on a model with random weights."""
