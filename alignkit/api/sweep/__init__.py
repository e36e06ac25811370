"""`alignkit sweep`: train a recipe on a grid of settings, and rank the runs."""
