# Only a process of its own may import Model Optimizer.
collect_ignore = ["modelopt_sweep.py"]
