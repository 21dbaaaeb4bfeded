"""The policy, its heads and the explainer; decoding and replay; the model folder."""
