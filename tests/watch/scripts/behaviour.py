"""Reports how it was started, trains on spawned workers' batches, and then fails."""

import json
import os
import sys

imported_early = "torch" in sys.modules
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"

import torch  # noqa: E402


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.ones(3)


if __name__ == "__main__":
    facts = {"argv": sys.argv, "path": sys.path, "file": __file__, "stdin": sys.stdin.read(), "early": imported_early}
    print(json.dumps({**facts, "threads": torch.get_num_threads(), "site": os.environ.get("SITE_RAN")}))
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.utils.data.DataLoader(Items(), 4, num_workers=1, multiprocessing_context="spawn"):
        model(x).sum().backward()
        optimizer.step()
    model(torch.ones(5))
