"""Lets `python -m alignkit` and `accelerate launch -m alignkit` run the command line."""

from alignkit.cli.app import main

if __name__ == "__main__":
    main()
