# Passages of mixed lengths, in requests of mixed sizes.
task: embed
traffic:
  input_tokens: {median: 40, p95: 160, max: 230}
  inputs: 1-32
load: {concurrency: 4, requests: 100}
targets:
  e2e: {p95: 2s}
