"""From a typed conversation to tokens through the model's chat template, and from tokens back to a message."""
