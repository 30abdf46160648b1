# A short query with the passages that a search found.
task: rerank
traffic:
  input_tokens: {median: 40, p95: 160, max: 230}
  inputs: 20
load: {concurrency: 4, requests: 100}
targets:
  e2e: {p95: 2s}
