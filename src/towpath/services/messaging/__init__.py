"""Message correlation: matches messages and signals with subscriptions and START nodes."""
