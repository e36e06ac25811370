"""Recognise a dataset's format by its columns, and read each row into an `Example`."""
