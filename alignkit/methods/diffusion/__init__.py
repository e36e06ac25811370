"""Text diffusion: one denoiser under categorical, Gaussian or simplex noise."""
