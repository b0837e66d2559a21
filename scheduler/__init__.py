"""Plans, lanes, collectives, links, CUDA graphs and the means to watch them. Knows nothing of transformers."""
