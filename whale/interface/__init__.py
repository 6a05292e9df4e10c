"""The public functions. Each one's parameters are the fields of a request, which it hands to the service."""
