"""Model folders, the hub, and other projects' checkpoints."""
