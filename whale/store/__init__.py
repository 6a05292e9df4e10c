"""The database of profiles, plans, requests and jobs."""
