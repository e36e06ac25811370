# Token-level unlikelihood on a 135M model and the demo pairs' chosen completions.
extends: sft.yaml
method:
  name: unlikelihood
  alpha: 0.5
eval:
  metrics: [seq_rep_4, rep, perplexity]
  decoder: {max_new_tokens: 48}
