#!/usr/bin/env bash
#SBATCH --nodes=1 --ntasks-per-node=2 --gpus-per-node=2 --cpus-per-task=8 --mem=32G --time=01:00:00
#SBATCH --requeue
# Lightning needs one task per GPU. A requeued or resubmitted job resumes from its checkpoint.
srun flatscvi run data.h5ad --time-key day --cluster-key cell_type --out run --accelerator gpu --devices 2
