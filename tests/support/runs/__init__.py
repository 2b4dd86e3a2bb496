"""Small training runs. A module for each framework lets a process import only its own."""
