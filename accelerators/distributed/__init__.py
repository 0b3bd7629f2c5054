"""Forming a process group, and collectives that give the same answer on every backend."""
