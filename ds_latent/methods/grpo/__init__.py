"""GRPO: sample groups of rollouts, score them, and move towards the better ones."""
