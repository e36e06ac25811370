"""Methods that learn to use an index."""
