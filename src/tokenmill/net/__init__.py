"""HTTP plumbing that the server, the gateway and the lab share."""
