#!/usr/bin/env bash
# Run this on each host. Its arguments go to shardwise finetune:
#     HOSTS=2 FIRST_HOST=node01 examples/finetune/torchrun.sh --config job.toml --out /shared/runs/job
# After a crash, torchrun starts the ranks again and they resume from the newest checkpoint.
set -euo pipefail

exec torchrun --nnodes "${HOSTS:-1}" --nproc-per-node "${RANKS_PER_HOST:-gpu}" --max-restarts 2 \
    --rdzv-backend c10d --rdzv-endpoint "${FIRST_HOST:-localhost}:${PORT:-29500}" \
    -m shardwise finetune "$@"
