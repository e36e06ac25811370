"""`merge` and `push`: turn a finished run into a model that others can load."""
