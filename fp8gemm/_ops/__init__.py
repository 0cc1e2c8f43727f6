"""The public calls, their declarations and their sharding rules."""
