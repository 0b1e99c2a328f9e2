"""A name becomes a Workload."""
