import random

import numpy as np
import torch


class TorchRun:
    def __init__(self, seed):
        torch.manual_seed(seed)
        torch.set_num_threads(1)  # or sums differ from one process to the next
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 4))
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.data = np.random.default_rng(seed)
        self.state = {**vars(self), "random": torch.default_generator, "python": random}

    def step(self):
        loss = self.model(torch.tensor(self.data.random((3, 4), "f4"))).square().sum()
        self.scaler.scale(loss * random.random()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return loss.item()
