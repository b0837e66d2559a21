"""Plans, lanes, collectives, links and what a capture needs. It knows nothing of models."""
