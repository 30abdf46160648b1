# A new image, and then a second question about it.
traffic: {input_tokens: 20, output_tokens: 32, images: 1, turns: 2}
load: {concurrency: 1, requests: 8}
targets:
  ttft: {p95: 1min}
  tpot: {p95: 100ms}
