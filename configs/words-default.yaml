# Word problems on a pretrained model, with packed tokens.
#
#   ds-latent task words task
#   ds-latent sft --config configs/words-default.yaml \
#     --data.train task/sft.jsonl --data.val task/val.jsonl --run.dir runs/words
model:
  path: distilbert/distilgpt2
latent:
  max_thoughts: 4
prompt:
  max_answer_tokens: 4
train:
  steps: 1100
  batch_size: 16
  lr: 3.0e-4
  warmup_steps: 20
sft:
  method: packed-tokens
  stretch: true
eval:
  every: 275
