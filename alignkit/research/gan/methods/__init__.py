"""The GAN methods, one to a file, and the method that trains a discriminator alone."""
