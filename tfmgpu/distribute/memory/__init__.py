"""What a step takes in memory, by a trace and as measured, and the cuts that follow from it."""
