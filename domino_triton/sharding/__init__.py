"""Where tensors lie on the ranks: groups, placements, buckets and whole tensors."""
