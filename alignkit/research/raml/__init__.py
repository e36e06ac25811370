"""Reward-augmented maximum likelihood."""
