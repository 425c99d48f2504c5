"""Model parallelism, and the estimate of memory that it is planned with."""
