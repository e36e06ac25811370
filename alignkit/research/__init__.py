"""Research families. Each is a plug-in that ships with alignkit.

The core never imports this package, and no family imports another. The core's registries name a family's classes
as strings, and leave out those whose folder has been removed.
"""
