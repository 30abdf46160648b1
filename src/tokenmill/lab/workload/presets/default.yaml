# Short, unrelated requests that fit any context.
traffic: {input_tokens: 256, output_tokens: 64}
load: {concurrency: 4, requests: 40}
targets:
  ttft: {p95: 2s}
  tpot: {p95: 100ms}
