# Soft-masked diffusion on a small transformer with random weights.
extends: diffusion_lm.yaml
method: soft_masked
