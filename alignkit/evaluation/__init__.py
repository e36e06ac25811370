"""Metrics of models and of their completions, with confidence intervals, tables and reports."""
