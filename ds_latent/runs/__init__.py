"""What a run leaves on disk: its folder, checkpoints, exports and trackers."""
