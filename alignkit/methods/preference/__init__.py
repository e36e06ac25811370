"""Methods that learn from compared or labelled completions."""
