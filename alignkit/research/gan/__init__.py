"""Language GANs, discriminators, and the decoders that a discriminator guides.

Throughout, a *real* completion is a dataset row's own and a *fake* one is generated. p is the generator's
distribution. D is the discriminator's probability that a completion is real, the sigmoid of its logit d.
"""
