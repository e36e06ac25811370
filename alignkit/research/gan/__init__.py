"""Language GANs, discriminators, and the decoders that a discriminator guides."""
