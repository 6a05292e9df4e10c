"""The routes. Each validates, calls a plain function and maps the result."""
