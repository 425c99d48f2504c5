"""All-reduce and its kin: within a worker, between workers, and over a whole mesh."""
