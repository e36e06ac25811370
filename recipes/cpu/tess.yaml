# TESS on a small transformer with random weights.
extends: diffusion_lm.yaml
method: tess
