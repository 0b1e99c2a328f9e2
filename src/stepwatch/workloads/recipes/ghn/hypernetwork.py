"""GHN-2 (Knyazev et al., 2021): all of a network's weights, from its graph, in one pass."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stepwatch as sw

from .decoders import Decoders
from .gnn import GatedGraphNetwork, NodeEmbedding
from .graphs import Graph


class Design(NamedTuple):
    classes: int
    hidden: int
    channels: int
    kernel: int
    cutoff: int


class Hypernetwork(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.embedding = NodeEmbedding(design.hidden, design.classes, design.kernel)
        self.gnn = GatedGraphNetwork(design.hidden, design.cutoff)
        self.decoders = Decoders(design.hidden, design.channels, design.kernel, design.classes)
        # No weight's shape shows the cutoff, so the design is saved with the weights.
        self.register_buffer("saved_design", torch.tensor(design))
        self.register_load_state_dict_pre_hook(_refuse_other_design)

    def forward(self, graphs: Sequence[Graph]) -> list[dict[str, Tensor]]:
        """For each graph, its network's parameters by name."""
        nodes = [node for graph in graphs for node in graph.nodes]
        of_nodes = iter(self.decoders(self.gnn(self.embedding(nodes), graphs), nodes))
        return [{k: v for own in islice(of_nodes, len(graph.nodes)) for k, v in own.items()} for graph in graphs]


def _refuse_other_design(model: Hypernetwork, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    saved = weights.get(f"{prefix}saved_design")
    if saved is not None and (design := Design(*saved.tolist())) != model.design:
        raise sw.UsageError(f"These weights are of {design}, not {model.design}. Give the options of their run.")
