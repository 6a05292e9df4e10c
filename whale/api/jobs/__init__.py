"""The job queue. The scheduler starts a supervisor for each job, which outlives the service and watches the runner."""
