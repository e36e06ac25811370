"""Losses as pure tensor functions. They return unreduced values, and use no model, configuration or file."""
