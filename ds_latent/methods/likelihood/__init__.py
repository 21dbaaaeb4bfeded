"""Learning from answers alone, by the likelihood of the gold answer."""
