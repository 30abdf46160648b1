# Long prompts and long replies, which fill the KV cache.
traffic: {input_tokens: 3k-5k, output_tokens: 750-1250}
load: {concurrency: 4, requests: 40}
targets:
  ttft: {p95: 5s}
  tpot: {p95: 100ms}
  error_rate: 1%
