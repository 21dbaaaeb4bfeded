# `packed-tokens` on polynomials of length 8, with the commands and the examples of polynomial-default.yaml.
sft: {method: packed-tokens}
latent: {per_thought: 1, max_thoughts: 8}
prompt: {max_answer_tokens: 4}
train: {epochs: 24, batch_size: 128, lr: 1.0e-3, warmup_steps: 20}
eval: {every: 250}
engine: {precision: fp32, token_budget: 16384}
