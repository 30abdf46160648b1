version: 1
name: sample
traffic: {input_tokens: 100, output_tokens: {median: 4, p95: 6, max: 8}}
load: {concurrency: 2, requests: 4}
targets:
  ttft: {p95: 2s}
  error_rate: 1%
