# A quarter of the clients read slowly, which should not slow the rest.
traffic:
  input_tokens: 50-300
  output_tokens: 100-300
  tenants:
    - {name: normal, weight: 3}
    - {name: slow, read_rate: 10/s}
load: {concurrency: 8, requests: 60}
targets:
  ttft: {p95: 2s}
  tpot: {p95: 100ms}
  error_rate: 1%
