version: 1
signals:
  running: acme_active_requests
  waiting: {name: acme_requests, labels: {state: queued}}
  ttft: {name: acme_first_token_ms, scale: 0.001}
