"""A second device without hardware: `cuda:0`, computed by the CPU. `README.md` says what it covers."""
