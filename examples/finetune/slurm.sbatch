#!/usr/bin/env bash
# One task for each GPU. The arguments go to shardwise finetune:
#     sbatch examples/finetune/slurm.sbatch --config job.toml --out /shared/runs/job
# Five minutes before the time limit, the job saves a checkpoint and stops. Submit it again to go on.
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

srun --kill-on-bad-exit shardwise finetune "$@"
