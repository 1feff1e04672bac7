"""Several processes: shards, who orthogonalises each matrix, and compressed gradients."""
