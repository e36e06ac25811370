"""Contrastive training and decoding against degeneration."""
