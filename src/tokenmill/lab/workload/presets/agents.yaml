# Tool loops: a long shared prompt, a growing history, short replies and short pauses.
traffic:
  input_tokens: {median: 150, p95: 450, max: 550}
  output_tokens: {median: 60, p95: 150, max: 200}
  prefix_tokens: 2k
  prefixes: 2
  turns: 4-8
  think_time: {median: 300ms, p95: 2s, max: 5s}
load: {concurrency: 8, requests: 100}
targets:
  ttft: {p95: 5s}
  tpot: {p95: 100ms}
  error_rate: 1%
