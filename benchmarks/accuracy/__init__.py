"""How far the cost model is from real runs, and the fit that makes it so."""
