"""`generate` and `score`: one model over the rows of a dataset."""
