"""One address for many models and replicas: identity, quotas, routing and failover."""
