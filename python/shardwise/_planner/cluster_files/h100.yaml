# Hosts of eight H100 SXM with NVLink, and 400 Gb/s of InfiniBand for each device.
# The rates are about what such a device sustains, and so are below the peaks of its data sheet.
name: H100 SXM 80 GB
devices_per_host: 8
memory: 79GiB
bfloat16_tflops: 650 # The peak is 989.
float32_tflops: 50 # The peak is 67.
attention_tflops: 300 # This is for FlashAttention-2, which ATen has.
memory_bandwidth: 2700GB # The peak is 3,350.
link_bandwidth: 360GB # The peak is 450 each way.
network_bandwidth: 45GB
offload_bandwidth: 40GB
