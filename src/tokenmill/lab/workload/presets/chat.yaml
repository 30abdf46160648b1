# People who read a reply, think and ask again, under one system prompt.
traffic:
  input_tokens: {median: 60, p95: 300, max: 800}
  output_tokens: {median: 120, p95: 400, max: 600}
  prefix_tokens: 200
  turns: 1-4
  think_time: {median: 3s, p95: 10s, max: 20s}
load: {concurrency: 8, requests: 100}
targets:
  ttft: {p95: 2s}
  first_visible: {p95: 5s}
  tpot: {p95: 100ms}
  error_rate: 1%
