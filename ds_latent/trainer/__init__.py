"""The training loop, and the interfaces of methods, loss terms and callbacks."""
