# RankGAN. Its time grows with num_rollouts and the square of the completions' length.
extends: discriminator.yaml
stages:
  rankgan:
    method: {name: rankgan, discriminator: "stage:discriminator", num_rollouts: 2}
    model: {name: "stage:sft"}
    decoder: {max_new_tokens: 24}
    train: {global_batch_size: 8, max_steps: 12}
