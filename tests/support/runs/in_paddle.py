import paddle


class PaddleRun:
    """Each has other generated names, as a new process with other code would."""

    def __init__(self, seed, dtype="float32"):
        generator = paddle.seed(seed)
        layers = paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4), paddle.nn.Dropout()
        self.model = paddle.nn.Sequential(*layers, paddle.nn.Linear(4, 4))
        rate = paddle.optimizer.lr.StepDecay(0.1, 2)
        groups = [{"params": layer.parameters()} for layer in self.model]
        self.optimizer = paddle.optimizer.AdamW(rate, parameters=[g for g in groups if g["params"]])
        self.state = {**vars(self), "random": generator, "scaler": paddle.amp.GradScaler()}
        self.scheduler = rate

    def step(self):
        loss = self.model(paddle.rand([3, 4])).square().sum()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.clear_grad()
        return loss.item()
