"""The strategies over several hosts, and what keeps their workers together."""
