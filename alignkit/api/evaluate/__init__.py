"""`eval` and `report`: compare models on the same rows, and show the results."""
