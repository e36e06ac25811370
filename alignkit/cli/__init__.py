"""The command line: each command parses its arguments, calls one API function and prints the result."""
