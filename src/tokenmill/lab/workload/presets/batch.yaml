# Offline work, where only throughput and errors matter.
traffic:
  input_tokens: {median: 600, p95: 2k, max: 4k}
  output_tokens: {median: 150, p95: 500, max: 1k}
load: {concurrency: 32, requests: 200}
targets:
  e2e: {p99: 10min}
  error_rate: 0.1%
