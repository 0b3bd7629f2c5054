"""The one script that every launcher runs unchanged. Each process leaves a report in the working folder."""

import json
import os
from pathlib import Path

import torch

from accelerators import get_device

device = get_device()
with device.init_process_group(join_timeout=120) as group:
    total = group.all_reduce(device.to(torch.tensor([10**group.rank])))
    report = {**vars(group.ranks), "total": total.item(), "torch_world_size": torch.distributed.get_world_size()}
    Path(f"{os.getpid()}.json").write_text(json.dumps(report))
