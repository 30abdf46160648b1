"""What the gateway says of itself: metrics, spans, alerts and a dashboard."""
