# What `--method NAME` sets. A user's own settings go on top. docs/methods.md describes each.

no-cot:
  latent: {heads: false, max_thoughts: 0}
  sft: {explainer_weight: 0}

cot:
  latent: {heads: false}
  sft: {last_stage: 0, explainer_weight: 0}

coconut:
  latent: {heads: false, per_thought: 2, max_thoughts: 3}
  sft: {first_stage: 0, stage_mixing: 0.3, reset_optimizer: stage, explainer_weight: 0}

sim-cot:
  latent: {heads: false, per_thought: 2, max_thoughts: 5}
  sft: {first_stage: 0, reset_optimizer: stage}

atp-latent:
  latent: {heads: true}

codi:
  latent: {heads: false, per_thought: 1, max_thoughts: 6}
  sft: {curriculum: false, explainer_weight: 0}
  parts: {method: "ds_latent.parts:Codi", latent: "ds_latent.parts:ProjectionHead"}

codi-sim-cot:
  latent: {heads: false, per_thought: 1, max_thoughts: 6}
  sft: {curriculum: false}
  parts: {method: "ds_latent.parts:Codi", latent: "ds_latent.parts:ProjectionHead"}

pccot:
  latent: {heads: false, per_thought: 1, max_thoughts: 24}
  sft: {curriculum: false, explainer_weight: 0}
  parts:
    method: {name: "ds_latent.parts:Codi", embeddings: false}
    loop: {name: "ds_latent.parts:Jacobi", iterations: 3}

soft-tokens:
  latent: {heads: true, per_thought: 4}
  sft: {forced_share: 1, explainer_weight: 0}
  parts: {latent: "ds_latent.parts:SoftTokens"}

# Ours.

forced-codes:
  latent: {heads: true}
  sft: {forced_share: 1, transplant: true}
  parts: {latent: "ds_latent.parts:CodeHead"}

packed-tokens:
  latent: {heads: true}
  sft: {forced_share: 1, transplant: true, explainer_weight: 0}
  parts: {latent: {name: "ds_latent.parts:SoftTokens", places: 4}}

# Controls: positions that carry nothing, and CODI's losses alone.

pause:
  latent: {heads: false, per_thought: 1, max_thoughts: 6}
  sft: {curriculum: false, explainer_weight: 0}
  parts: {loop: {name: "ds_latent.parts:Jacobi", iterations: 0}}

codi-no-latents:
  latent: {heads: false, max_thoughts: 0}
  sft: {explainer_weight: 0}
  parts: {method: "ds_latent.parts:Codi"}
