"""What a step does with its problems: SFT, GRPO, and their loss terms."""
