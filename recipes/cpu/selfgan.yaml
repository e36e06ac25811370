# SelfGAN with Coop-MCTS. Decode with decoder.name=coop_mcts reward=runs/selfgan/selfgan/discriminator.
extends: discriminator.yaml
stages:
  selfgan:
    method: {name: selfgan, discriminator: "stage:discriminator"}
    model: {name: "stage:sft"}
    decoder: {name: coop_mcts, num_simulations: 10, max_new_tokens: 24}
    train: {global_batch_size: 8, max_steps: 12}
