# The demo: DPO teaches a small chat model to put its conclusion first.
method:
  name: dpo
  loss_type: [sigmoid, sft]  # the SFT term makes the preference show in greedy completions after a few steps
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/train.jsonl
  eval: demo/test.jsonl
  max_length: 256
train:
  learning_rate: 5e-4
  global_batch_size: 8
  num_train_epochs: 3  # after one, the model has the opening but not yet the ending, and its completions loop
output_dir: runs/demo
