"""What the routes take and return. A plan is `whale.ir.plan.Plan` itself."""
