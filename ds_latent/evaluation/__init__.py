"""Grade what a model answers, and say how sure the figures are."""
