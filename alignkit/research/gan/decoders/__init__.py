"""Decoders whose search is guided by a discriminator."""
