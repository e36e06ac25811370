"""`chat`: a conversation with one model, or with several in turn."""
