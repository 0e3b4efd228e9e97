"""The `shardwise` command, and the launcher of its ranks."""
