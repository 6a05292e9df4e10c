"""Search for the best plan: CP-SAT chooses shardings, and dynamic programming chooses stages."""
