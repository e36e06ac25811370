"""`data prepare` and `data audit`: clean, split and inspect a dataset."""
