"""`Program.dump`: the statistics of every tensor."""
