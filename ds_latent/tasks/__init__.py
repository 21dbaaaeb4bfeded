"""Generated tasks and tiny models, so that nothing needs a download."""
