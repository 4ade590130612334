"""HDBSCAN's spanning tree and cluster hierarchy."""
