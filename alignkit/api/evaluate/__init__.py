"""`alignkit eval` and `alignkit report`: compare models on the same rows, and show the results."""
