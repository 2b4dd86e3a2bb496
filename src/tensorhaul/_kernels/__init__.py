"""Code that runs over every value: C where it was built, with NumPy twins."""
