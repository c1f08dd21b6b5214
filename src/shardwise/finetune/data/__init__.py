"""From the user's files to each step's batch: records, examples, tokens, rows and batches, in that order."""
