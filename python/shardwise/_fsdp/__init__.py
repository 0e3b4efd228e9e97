"""The `nn.Module` side of fully_shard. What happens in a unit is decided in C++."""
