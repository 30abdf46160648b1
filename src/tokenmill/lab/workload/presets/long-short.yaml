# Long prompts and short replies, which load prefill.
traffic: {input_tokens: 3k-5k, output_tokens: 50-150}
load: {concurrency: 4, requests: 40}
targets:
  ttft: {p95: 5s}
  tpot: {p95: 100ms}
  error_rate: 1%
