"""The diffusion methods. Each holds its noise, its loss and its sampler."""
