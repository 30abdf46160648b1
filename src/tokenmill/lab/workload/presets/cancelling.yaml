# A third of the clients hang up early in a long reply, which should free the server at once.
traffic:
  input_tokens: 50-300
  output_tokens: 100-300
  tenants:
    - {name: staying, weight: 2}
    - {name: leaving, output_tokens: 500, cancel_after: 1-30}
load: {concurrency: 8, requests: 60}
targets:
  ttft: {p95: 2s}
  tpot: {p95: 100ms}
  error_rate: 1%
