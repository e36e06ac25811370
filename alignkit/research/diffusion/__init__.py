"""Text diffusion: models that generate a whole completion by denoising it."""
