# Short recordings. Give your own as traffic.audio.
task: transcribe
load: {concurrency: 4, requests: 16}
targets:
  e2e: {p95: 20s}
