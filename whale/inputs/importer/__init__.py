"""Make a cluster file from what nvidia-smi and nccl-tests print, and from hostfiles."""
