"""Read rows from files and from the Hub, without interpreting their columns."""
