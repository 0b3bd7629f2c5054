"""How the ranks find each other, and agree on a job before any backend starts."""
