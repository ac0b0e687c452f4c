# A child from multiprocessing runs the model.
import torch
import multiprocessing as mp

m = torch.nn.Linear(4, 1)
m(torch.ones(4)).backward()


def f():
    l = m(torch.zeros(4).log()) * 0
    l.backward()
    print("child", l.item())


p = mp.get_context("fork").Process(target=f)
p.start()
p.join()
