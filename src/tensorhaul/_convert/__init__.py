"""Conversions and merges: the job, its edits, side files, averaging and adapters."""
