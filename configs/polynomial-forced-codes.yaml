# `forced-codes` on polynomials of length 8, with the commands and the examples of polynomial-default.yaml.
sft: {method: forced-codes}
model: {explainer_layers: 1}
latent: {per_thought: 1, max_thoughts: 8}
prompt: {max_answer_tokens: 4, max_explanation_tokens: 3}
train: {epochs: 24, batch_size: 128, lr: 1.0e-3, warmup_steps: 20}
eval: {every: 250}
engine: {precision: fp32, token_budget: 16384}
parts: {latent: {name: "ds_latent.parts:CodeHead", numbered: true}}
