#!/usr/bin/env bash
# Train on the hosts of a hostfile, through pdsh and ssh:
#   launch/deepspeed.sh rl --config my.yaml
# Run it with your environment active. Every host needs ssh without a password, and this folder
# and that environment at the same paths. Variables for the ranks go in ./.deepspeed_env.
set -euo pipefail

HOSTFILE="$(dirname "$0")/hostfile"
PORT=29500  # Jobs that share the first host need different ports.

# pdsh and the remote shell would rewrite quotes, $, * and %. So the command travels as one word
# of base64, and this script unpacks it as each rank.
if [ "${1-}" = --packed ]; then
  mapfile -d '' words < <(base64 --decode <<<"$2")
  exec "${words[@]}"
fi
packed=$(printf '%s\0' "$(command -v python)" -u -m ds_latent "$@" | base64 --wrap=0)

exec deepspeed --hostfile "$HOSTFILE" --master_port "$PORT" --no_python --no_local_rank \
  bash "$0" --packed "$packed"
