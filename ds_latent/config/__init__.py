"""A run's settings: their types and defaults, and how files and overrides become them."""
