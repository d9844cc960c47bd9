"""One file for each reason to evict or load a model. Each makes a plan, and `plans` carries it out."""
