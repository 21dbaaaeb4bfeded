#!/usr/bin/env bash
# Train on the hosts of a hostfile, through pdsh and ssh:
#   launch/deepspeed.sh rl --config my.yaml
# Run it with your environment active. Every host needs ssh without a password, and this folder
# and that environment at the same paths. Variables for the ranks go in ./.deepspeed_env.
set -euo pipefail

HOSTFILE="$(dirname "$0")/hostfile"
PORT=29500  # Jobs that share the first host need different ports.

exec deepspeed --hostfile "$HOSTFILE" --master_port "$PORT" --module ds_latent "$@"
