"""Comparisons between BCOS and its peers: see measured.md and papers.md in docs/training."""
