# `sim-cot` on polynomials of length 8, with the commands and the examples of polynomial-default.yaml.
sft: {method: sim-cot}
model: {explainer_layers: 1}
latent: {per_thought: 1, max_thoughts: 8}
prompt: {max_answer_tokens: 20, max_explanation_tokens: 3}
train: {epochs: 24, batch_size: 128, lr: 1.0e-3, warmup_steps: 20}
eval: {every: 250}
engine: {precision: fp32, token_budget: 16384}
