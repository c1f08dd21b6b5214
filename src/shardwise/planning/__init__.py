"""How much memory a job will take, and how to make it fit, worked out with no GPU and no weights."""
