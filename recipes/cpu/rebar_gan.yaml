# A GAN with the REBAR estimator.
extends: discriminator.yaml
stages:
  rebar_gan:
    method: {name: rebar_gan, discriminator: "stage:discriminator"}
    model: {name: "stage:sft"}
    decoder: {max_new_tokens: 24}
    train: {global_batch_size: 8, max_steps: 12}
