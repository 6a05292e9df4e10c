"""Step time and memory for any plan, from op metadata and the cluster description alone."""
