"""The one engine behind `fully_shard` and `replicate`. docs/architecture.md follows a parameter through it."""
