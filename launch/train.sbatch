#!/usr/bin/env bash
# Train under Slurm, and requeue until the target is reached:
#   ds-latent prepare --config my.yaml
#   sbatch launch/train.sbatch rl --config my.yaml
# Submit it with your environment active. Edit the next five lines; a task is one GPU.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Seconds of warning before the time limit: allow a step, a save, and 60 for Slurm's own slack.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --job-name=ds-latent

# Compute nodes read what `ds-latent prepare` fetched, and do not wait for the hub.
export HF_HUB_OFFLINE=1

output=$(mktemp)
trap 'rm -f "$output"' EXIT

# Since Slurm 22.05, srun does not inherit --cpus-per-task. tee must outlive the ranks, which
# still save after scancel.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m ds_latent "$@" |
  (trap '' TERM && exec tee "$output")
status=${PIPESTATUS[0]}

# 75: stopped on request. If it saved no new step, the next job would do the same, for ever.
if [ "$status" -eq 75 ] && [[ "$1" = sft || "$1" = rl ]]; then
  if grep -q 'Saved step [1-9]' "$output"; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Not requeued: the job was stopped before it took a step. Raise --time well above" \
      "the warning of --signal, or raise run.max_minutes, and submit it again." >&2
  fi
fi
exit "$status"
