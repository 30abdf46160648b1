# One image at a time, at the model's own size and steps.
task: image
traffic: {input_tokens: 10}
load: {concurrency: 1, requests: 4}
