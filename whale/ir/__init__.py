"""Plain data that every other part shares: graphs, rules, clusters, plans and schedules."""
