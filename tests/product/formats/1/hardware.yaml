version: 1
gpus:
  h100: {hour: 2.90}
  t4: {memory: 15GiB, memory_gb_per_s: 320, tflops: {bf16: 65, int8: 130}, hour: 0.35}
