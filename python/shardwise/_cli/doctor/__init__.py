"""`shardwise doctor`: what was built, what is running, and what does not fit."""
