"""Tuning for CPUs: oneDNN's matrix products and glibc's allocator. Neither is used on a GPU."""
