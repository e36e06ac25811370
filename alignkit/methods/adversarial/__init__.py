"""Language GANs, and the discriminator on its own."""
