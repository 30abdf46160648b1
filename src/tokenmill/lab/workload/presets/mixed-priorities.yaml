# Urgent short requests among heavy ones that can wait.
traffic:
  tenants:
    - {name: urgent, input_tokens: 50-300, output_tokens: 50-150, request: {priority: -10}}
    - {name: background, input_tokens: 1k-2k, output_tokens: 100-400, request: {priority: 10}, targets: {e2e: {p95: 5min}}}
load: {concurrency: 8, requests: 80}
targets:
  ttft: {p95: 2s}
  tpot: {p95: 100ms}
  error_rate: 1%
