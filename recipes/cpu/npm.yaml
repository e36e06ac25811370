# NPM teaches a 66M masked model to fill gaps with phrases from an index.
method:
  name: npm
  sequence_tokens: 32
model:
  name: distilbert/distilbert-base-uncased
data:
  train: ../islands/passages.jsonl
train:
  global_batch_size: 16
  num_train_epochs: 10
