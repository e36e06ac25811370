"""`train`, `check` and `prefetch`: from a recipe to a finished run."""
