"""The database of profiles, plans, requests, jobs and measurements."""
