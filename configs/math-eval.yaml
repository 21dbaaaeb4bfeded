# The four sets of the papers' tables, from the hub. The last line of the table is their mean.
#   ds-latent eval runs/rl/model --config configs/math-eval.yaml
# NOT RUN against the hub by this project.
sets:
  GSM8K:
    data: openai/gsm8k:main:test
  GSM-Hard:
    data: reasoning-machines/gsm-hard:train
    columns: {question: input, answer: target}
  MultiArith:
    data: ChilleD/MultiArith:test
    columns: {answer: final_ans}
  SVAMP:
    data: ChilleD/SVAMP:train+test
    columns: {question: "{Body} {Question}"}
