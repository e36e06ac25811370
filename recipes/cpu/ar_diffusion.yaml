# AR-Diffusion on a small transformer with random weights.
extends: diffusion_lm.yaml
method: {name: ar_diffusion, latent_size: 16, num_layers: 2}
