"""What the methods that learn from their own rollouts share: sampling, scoring and records."""
