"""Graphs, the hypernetwork and `fill_weights`."""

import copy
import math

import networkx
import pytest
import torch
from fit.aids import same_state
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import stepwatch as sw
from stepwatch.workloads.recipes.ghn import fill_weights, load_hypernetwork
from stepwatch.workloads.recipes.ghn.architectures import Network, draw_architectures
from stepwatch.workloads.recipes.ghn.decoders import tile
from stepwatch.workloads.recipes.ghn.gnn import GatedGraphNetwork
from stepwatch.workloads.recipes.ghn.graphs import extract_graph
from stepwatch.workloads.recipes.ghn.hypernetwork import Design, Hypernetwork


@pytest.fixture
def hypernetwork():
    torch.manual_seed(0)
    return Hypernetwork(Design(classes=10, hidden=8, channels=4, kernel=3, cutoff=5))


def chain():
    first = [nn.Conv2d(1, 6, 5, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Conv2d(6, 9, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(9, 10))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False)
        self.dilated = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2, bias=False)
        self.norm, self.head = nn.GroupNorm(2, 8), nn.Linear(8, 10, bias=False)

    def forward(self, x):
        y = self.depthwise(x) * torch.tensor(2.0)
        y = y * y.sigmoid()
        y += x
        y = self.norm(torch.cat([y, self.dilated(y)], 1) + 1)
        y = F.avg_pool2d(y * y.mean((2, 3), keepdim=True), 2)
        return self.head(F.adaptive_avg_pool2d(y, 1).view(x.size(0), x.shape[1] * 2))


def test_a_chain_gives_the_papers_nodes():
    nodes = extract_graph(chain()).nodes
    assert [node.primitive for node in nodes] == "input conv bn max_pool conv bias glob_avg conv bias".split()  # noqa: SIM905
    assert [node.inputs for node in nodes] == [[], *([number] for number in range(8))]
    assert [*nodes[2].targets] == ["1.weight", "1.bias"] and nodes[3].shape == (1, 1, 2, 2)


def test_branches_join_and_the_model_is_left_as_it_was():
    model = Branching().eval()
    attributes = set(vars(model))
    assert [(node.primitive, node.inputs) for node in extract_graph(model).nodes] == [
        *[("input", []), ("sep_conv", [0]), ("sum", [0, 1]), ("dil_conv", [2]), ("concat", [2, 3]), ("ln", [4])],
        *[("glob_avg", [5]), ("cse", [5, 6]), ("avg_pool", [7]), ("glob_avg", [8]), ("conv", [9])],
    ]
    assert set(vars(model)) == attributes and not any(module.training for module in model.modules())


def test_the_sweeps_equal_the_formula_node_by_node():
    """With networkx for the distances."""
    torch.manual_seed(0)
    gnn, graphs = GatedGraphNetwork(8, cutoff=3).double(), [extract_graph(Branching()), extract_graph(chain())]
    start = torch.randn(20, 8, dtype=torch.float64)
    expected = []
    for graph, states in zip(graphs, map(list, start.split([11, 9])), strict=True):
        edges = networkx.DiGraph([(u, v) for v, node in enumerate(graph.nodes) for u in node.inputs])
        for heard, order in ((edges.reverse(), sorted(edges)), (edges, sorted(edges, reverse=True))):
            for v in order:
                message = torch.zeros(8, dtype=torch.float64)
                for u, distance in networkx.single_source_shortest_path_length(heard, v, cutoff=3).items():
                    if distance:
                        message = message + gnn.virtual(states[u]) / distance + (distance == 1) * gnn.direct(states[u])
                states[v] = gnn.update(message, states[v])
        expected += states
    assert_close(gnn(start, graphs), gnn.norm(torch.stack(expected)))


def test_at_the_papers_size_it_has_the_papers_parameters():
    with torch.device("meta"):
        model = Hypernetwork(Design(classes=10, hidden=32, channels=64, kernel=11, cutoff=50))
    # Less the embeddings of attention and of positional encodings, which a CNN does not have.
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_620_764 - 2 * 32


def test_tiling_is_modulo_on_every_axis():
    block, shape = torch.randn(4, 4, 3, 3), (9, 2, 7, 1)
    indices = torch.meshgrid(*(torch.arange(n) % m for n, m in zip(shape, block.shape, strict=True)), indexing="ij")
    assert torch.equal(tile(block, shape), block[indices])


def test_predictions_are_normalised(hypernetwork):
    decoders = hypernetwork.decoders
    for layer in (decoders.kernels[-1], decoders.vectors[-1], decoders.class_kernel, decoders.class_bias):
        nn.init.zeros_(layer.weight)
        nn.init.constant_(layer.bias, 2 if layer in (decoders.class_kernel, decoders.class_bias) else 3)
    [weights] = hypernetwork([extract_graph(chain())])
    kernels = {"0.weight": 3 * math.sqrt(1 / 25), "4.weight": 3 * math.sqrt(2 / 6), "8.weight": 2 * math.sqrt(2 / 9)}
    biases = {"1.bias": math.tanh(3 / 5), "4.bias": math.tanh(3 / 5), "8.bias": math.tanh(2 / 5)}
    found = {name: weight.unique().item() for name, weight in weights.items()}
    assert found == pytest.approx(kernels | biases | {"1.weight": 2 / (1 + math.exp(-3 / 2))})


def test_a_networks_weights_do_not_depend_on_its_company(hypernetwork):
    graphs = [extract_graph(Branching()), extract_graph(chain())]
    assert_close(hypernetwork(graphs), [hypernetwork([graph])[0] for graph in graphs])


def test_held_out_architectures_are_new_and_all_run():
    sets = draw_architectures(300)
    bodies = [tuple(stage[:4] for stage in stages) for group in sets.values() for stages in group]
    assert len(set(bodies)) == len(bodies) == 350
    assert max(map(len, sets["train"])) < min(map(len, sets["deeper"]))
    assert max(s.width for net in sets["train"] for s in net) < min(s.width for net in sets["wider"] for s in net)
    assert draw_architectures(5)["unseen"] == sets["unseen"]
    assert all(Network(stages, 3, 7).eval()(torch.ones(1, 3, 4, 4)).shape == (1, 7) for stages in sets["deeper"])


@pytest.mark.parametrize(("name", "classes"), [("resnet18", 10), ("resnet18", 1000), ("mobilenet_v3_small", 10)])
def test_torchvisions_networks_get_every_parameter(hypernetwork, name, classes, recwarn):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model = models.get_model(name, num_classes=classes)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, math.nan)
    images = torch.randn(4, 3, 32, 32)
    fill_weights(hypernetwork, model, images)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.eval()(images).isfinite().all()
    assert any("stand for no classes" in str(warning.message) for warning in recwarn) == (classes != 10)


def test_batch_norm_is_measured_on_the_images_and_left_as_it_was_set(hypernetwork):
    images, model = torch.randn(16, 1, 8, 8), chain()
    fill_weights(hypernetwork, model, images)
    assert_close(model[1].running_mean, model[0](images).mean((0, 2, 3)))
    assert_close(model[1].running_var, model[0](images).var((0, 2, 3)))
    assert model.training and model[1].momentum == 0.1
    assert not fill_weights(hypernetwork, model)[1].running_mean.any()


def test_a_shared_layer_is_predicted_once(hypernetwork):
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, shared, nn.Linear(4, 10))
    assert hypernetwork([extract_graph(model)])[0].keys() == dict(model.named_parameters()).keys()


class Choosy(nn.Sequential):
    def forward(self, x):
        return self[0](x) if x.sum() > 0 else x


class Forgetful(nn.Sequential):
    def forward(self, x):
        return self[0](x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Conv2d(1, 4, 3), nn.PReLU()), r"Unsupported layer PReLU, which holds 1\.weight"),
        (nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ConvTranspose2d(1, 4, 3))), r"ConvTranspose2d.* 1\.0\.weight"),
        (nn.Sequential(nn.Linear(4, 4), nn.MultiheadAttention(4, 2)), "MultiheadAttention"),
        (Choosy(nn.Linear(4, 4)), r"cannot read Choosy\.forward"),
        (Forgetful(nn.Linear(4, 4), nn.Linear(4, 10)), r"1\.weight cannot be predicted"),
        (nn.Sequential(nn.ReLU()), "with Conv2d or Linear"),
    ],
)
def test_what_cannot_be_predicted_is_named_and_nothing_is_changed(hypernetwork, model, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(sw.UsageError, match=message):
        fill_weights(hypernetwork, model)
    assert same_state(model.state_dict(), before)


def test_the_design_is_saved_with_the_weights(hypernetwork, tmp_path):
    torch.save(hypernetwork.state_dict(), "weights.pt")
    loaded, graph = load_hypernetwork("."), extract_graph(chain())
    assert loaded.gnn.cutoff == 5 and same_state(loaded([graph])[0], hypernetwork([graph])[0])
    with pytest.raises(sw.UsageError, match=r"cutoff=5\), not .*cutoff=50"):
        Hypernetwork(hypernetwork.design._replace(cutoff=50)).load_state_dict(hypernetwork.state_dict())

    torch.save(chain().state_dict(), "other.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "weights.pt").read_bytes()[:900])
    for name, message in (("other.pt", "holds no hypernetwork"), ("cut.pt", "is damaged"), ("none", "There is no")):
        with pytest.raises(sw.UsageError, match=message):
            load_hypernetwork(name)
