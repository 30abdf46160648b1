# Retrieved passages, different each time, after shared instructions.
traffic:
  input_tokens: {median: 2500, p95: 5k, max: 7k}
  output_tokens: {median: 150, p95: 350, max: 500}
  prefix_tokens: 300
load: {concurrency: 4, requests: 60}
targets:
  ttft: {p95: 5s}
  tpot: {p95: 100ms}
  error_rate: 1%
