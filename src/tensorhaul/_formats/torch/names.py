"""What the trainers that build on torch call their files."""

import re

RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_(\d{1,6})\.pt")
DEEPSPEED_FILE = re.compile(r"(?s).*mp_rank_\d+_(model|optim)_states\.pt")
