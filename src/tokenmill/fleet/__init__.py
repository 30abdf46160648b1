"""The control plane: keeps replicas and a gateway as a fleet file declares them. No request passes through it."""
