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

# Since Slurm 22.05, srun does not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m ds_latent "$@"
status=$?

# 75: saved and stopped on request.
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
