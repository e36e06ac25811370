"""Pack a micro-batch's sequences into one prefix tree, so that shared tokens are computed once."""
