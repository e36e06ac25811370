"""Faster replacements for standard layers. Each gives the results of the layer that it replaces, up to rounding."""
