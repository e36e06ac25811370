"""`alignkit data label`: sample completions, and have a judge or a person compare them."""
