"""One loop, and the two objectives that it runs."""
