# OpenAssistant's best completion over its worst. Give data.train.path and data.eval.
method: dpo
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: {path: pairs_train.jsonl, max_rows: 320}
  eval: pairs_test.jsonl
  max_length: 384
