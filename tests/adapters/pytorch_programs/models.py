"""Calls models of many shapes, each of a class of its own, so that one report shows them all."""

import threading
from collections import UserDict

import torch
from torch import nn

from profiling_daemon import Runtime

runtime = Runtime(adapters=True)
X = torch.zeros(2, 4)


def model(name, forward, **children):
    module = type(name, (nn.Module,), {"forward": forward})()
    for key, child in children.items():
        module.add_module(key, child)
    return module


def one_layer(name):
    return model(name, lambda self, x: self.fc(x), fc=nn.Linear(4, 4))


def through_blocks(self, x):
    for block in self.blocks:
        x = block(x)
    return x


blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Tanh()])
nested = model("Nested", through_blocks, blocks=blocks)
for _ in range(3):
    nested(X)

twins = [one_layer("Twin"), one_layer("Twin")]
for twin in (*twins, twins[1]):
    twin(X)

act = nn.ReLU()
sides = {"left": nn.Sequential(act), "right": nn.Sequential(act, act)}
model("Shared", lambda self, x: self.right(self.left(x)), **sides)(X)

borrower = model("Borrower", lambda self, x, other: other(x))
model("Lender", lambda self, x: self.borrower(x, self.fc), borrower=borrower, fc=nn.Linear(4, 4))(X)

changed = model("Changed", through_blocks, blocks=nn.ModuleList([nn.ReLU()]))
changed(X)
changed.blocks.append(nn.Tanh())
changed(X)
del changed.blocks[0]  # which moves the other to its place
changed(X)


def improvise(self, x):
    x = nn.Sequential(nn.Tanh())(nn.ReLU()(x))
    self.late = nn.Linear(4, 4)
    return self.late(x)


improvised = model("Improvised", improvise)
for _ in range(50):
    improvised(X)

circular = one_layer("Circular")
circular.fc.owner = circular
circular(X)

hostile = one_layer("Incomparable")
type(hostile).__eq__ = type(hostile).__hash__ = type(hostile).__bool__ = None
hostile(X)

model("Lazy", lambda self, x: self.fc(x), fc=nn.LazyLinear(4))(X)

whole = model("Whole", lambda self, x: self.encoder(x), encoder=one_layer("Encoder"))
whole(X)
whole.encoder(X)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = one_layer("Part")

    def forward(self, x):
        return self.part(x)


Direct().forward(X)

inputs = model("Inputs", lambda self, *args, **kwargs: None)
ragged = torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)])
inputs(X, "text", [torch.zeros(3), None], list(range(1000)), extra=UserDict(a=torch.tensor(1), b=ragged))

barrier = threading.Barrier(3)


def meet(self, x):
    barrier.wait()  # so that all the calls are open at once
    return self.fc(x)


threaded = model("Threaded", meet, fc=nn.Linear(4, 4))
threads = [threading.Thread(target=threaded, args=[X]) for _ in range(barrier.parties)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

with runtime.span("request"):
    for twin in twins:
        twin(X)


def with_a_span(self, x):
    with runtime.span("prepare"):
        return self.fc(x)


model("Spanning", with_a_span, fc=nn.Linear(4, 4))(X)


def near_then_far(self, x):
    return self.far(self.near(x).to(self.far.weight.device))


moved = model("Moved", near_then_far, near=nn.ReLU(), far=nn.Linear(4, 4))
for _ in range(16):
    moved(X)
moved.far.to("meta")
for _ in range(2):
    moved(X)
moved.far.to_empty(device="cpu")
moved(X)
