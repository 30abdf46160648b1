"""What the metrics, the alerts and the dashboard must agree on."""

PREFIX = "tokenmill:gateway_"
OBJECTIVES = ("answered", "first_token", "time_a_token")
JOB = "tokenmill-gateway"
# A backend's metrics are not repeated once they are this old, so that a dead one shows as a gap and not a flat line.
STALE_SECONDS = 15
