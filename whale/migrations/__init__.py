"""Schema revisions, which `whale.store.database` applies on start."""
