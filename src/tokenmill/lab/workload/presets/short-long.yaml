# Short prompts and long replies, which load decode.
traffic: {input_tokens: 50-150, output_tokens: 750-1250}
load: {concurrency: 4, requests: 40}
targets:
  ttft: {p95: 1s}
  tpot: {p95: 100ms}
  error_rate: 1%
