"""The database of profiles and plans."""
