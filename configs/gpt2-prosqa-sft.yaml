# ProsQA (Hao et al., facebookresearch/coconut): reachability in a graph, in sentences.
# Run for a few steps only; its accuracy is unmeasured.
model:
  path: openai-community/gpt2
data:
  train: data/prosqa_train.json
  val: data/prosqa_valid.json
  rl_share: 0.2
run:
  dir: runs/prosqa-sft
latent:
  per_thought: 1
  max_thoughts: 6
prompt:
  max_answer_tokens: 80
train:
  epochs: 50
  batch_size: 128
  lr: 1.0e-4
sft:
  method: atp-latent
  first_stage: 0
  epochs_per_stage: 5
  reset_optimizer: stage
