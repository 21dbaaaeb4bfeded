"""The entries of a model folder, which can be looked at before torch is imported."""

MANIFEST = "ds_latent.json"
POLICY, EXPLAINER = "policy", "explainer"
METHOD_WEIGHTS = "method.safetensors"
FORMAT = 3
