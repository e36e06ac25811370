"""Strategies: how gradients are exchanged and where weights and optimizer state are kept."""
