"""Threads, processes, memory and progress."""
