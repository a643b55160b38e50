"""Which training samples most influenced a query: gradients in, influence scores out."""
