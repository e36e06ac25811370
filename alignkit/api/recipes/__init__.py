"""`init`, `import`, `schema` and `list`: help with writing a recipe."""
