"""Recipes: the command that starts a plan on its stack."""
