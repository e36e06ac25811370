"""Turn the files that people have into rows that are fit to train on: `data prepare` and `data audit`."""
