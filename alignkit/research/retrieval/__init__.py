"""Retrieval: the index, retrieval-augmented generation and the nonparametric masked model."""
