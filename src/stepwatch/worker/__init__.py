"""What runs inside a child process: build a workload, warm it up, time it."""
