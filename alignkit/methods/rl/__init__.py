"""Online methods, which learn from rewards on completions that the policy samples."""
