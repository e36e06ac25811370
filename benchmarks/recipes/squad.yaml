# Question generation. Write the rows with `benchmarks/gan_rows.py questions`. Each GAN sees 1,024 rows.
model: {name: distilbert/distilgpt2}
data: {train: runs/squad_rows/train.jsonl, max_length: 160}
train: {global_batch_size: 32}
stages:
  sft:
    method: sft
    train: {global_batch_size: 16, max_steps: 128, learning_rate: 1e-3}
  discriminator:  # against what a search finds, since that is where it will be asked
    method: {name: discriminator, generator: "stage:sft"}
    model: {name: "stage:sft"}
    decoder: {temperature: 0.5, max_new_tokens: 24}
    train: {global_batch_size: 16, max_steps: 48, learning_rate: 1e-3, seed: 1}
  coldgan:
    method: {name: coldgan, discriminator: "stage:discriminator"}
    model: {name: "stage:sft"}
    decoder: {max_new_tokens: 24}
    train: {max_steps: 32, seed: 2}
  selfgan:
    method: {name: selfgan, discriminator: "stage:discriminator"}
    model: {name: "stage:sft"}
    decoder: {num_simulations: 10, max_new_tokens: 24}
    train: {max_steps: 32, seed: 2}
