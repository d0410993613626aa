"""The model and the data of the runs kept here."""

import torch


def model():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))


def data(member=None):
    x = torch.linspace(-1, 1, 16).view(8, 2)
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())


def optimizer(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.5)


test_data = data
