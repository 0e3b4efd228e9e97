# Hosts of eight A100 SXM with NVLink, and 200 Gb/s of InfiniBand for each device.
# The rates are about what such a device sustains, and so are below the peaks of its data sheet.
name: A100 SXM 80 GB
devices_per_host: 8
memory: 79GiB
bfloat16_tflops: 250 # The peak is 312.
float32_tflops: 18 # The peak is 19.5.
attention_tflops: 180 # This is for FlashAttention-2, which ATen has.
memory_bandwidth: 1650GB # The peak is 2,039.
link_bandwidth: 230GB # The peak is 300 each way.
network_bandwidth: 22GB
offload_bandwidth: 20GB
