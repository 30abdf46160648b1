"""The workload file: traffic, load, targets, quality bar and prices."""
