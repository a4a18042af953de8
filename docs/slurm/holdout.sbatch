#!/usr/bin/env bash
#SBATCH --gpus=1 --cpus-per-task=4 --mem=16G --time=01:00:00
# parts=$(sbatch --parsable --array=0-11 holdout.sbatch)
# sbatch --dependency=afterok:$parts holdout.sbatch      # the same command without --shard merges the parts
flatscvi holdout data.h5ad --time-key day --out test --seeds 3 --flatness-weights 1 30 \
    ${SLURM_ARRAY_TASK_ID:+--shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"}
