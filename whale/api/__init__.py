"""The service: REST routes, the pool that searches, the job queue and the dashboard. It never imports TensorFlow."""
