# One video at a time, from its submission to its download.
task: video
traffic: {input_tokens: 10}
load: {concurrency: 1, requests: 2}
