# A few sentences, played as they arrive.
task: speak
traffic: {input_tokens: 20-60}
load: {concurrency: 2, requests: 20}
targets:
  ttft: {p95: 1s}
