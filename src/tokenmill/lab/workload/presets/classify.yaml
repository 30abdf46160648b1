# One text a request.
task: classify
traffic:
  input_tokens: {median: 40, p95: 160, max: 230}
load: {concurrency: 16, requests: 400}
targets:
  e2e: {p95: 2s}
