# RL from the model of gpt2-prosqa-sft.yaml, on the problems that it held out.
model:
  path: runs/prosqa-sft/model
data:
  train: data/prosqa_train.json
  val: data/prosqa_valid.json
  rl_share: 0.2
run:
  dir: runs/prosqa-rl
prompt:
  max_answer_tokens: 16
train:
  epochs: 2
reward:
  coherence: 0  # Sentences have no results. No other reward reads thoughts, so none is decoded.
