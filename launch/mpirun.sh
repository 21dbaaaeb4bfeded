#!/usr/bin/env bash
# Train through MPI's launcher. It needs mpi4py, which the `mpi` extra installs:
#   launch/mpirun.sh rl --config my.yaml
# Run it with your environment active. Every host needs this folder and that environment at the
# same paths.
set -euo pipefail

HOSTS=node1:1,node2:1  # host:ranks, with a rank for each GPU
RANKS=2                # their sum

exec mpiexec -n "$RANKS" -host "$HOSTS" "$(command -v python)" -m ds_latent "$@"
