"""An index of passages or tokens, and what RAG and NPM share around it."""
