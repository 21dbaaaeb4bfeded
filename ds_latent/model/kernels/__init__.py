"""The tree cache, and the attention and linear layers that make the latent loop fast."""
