"""The trainer behind `shardwise train`."""
