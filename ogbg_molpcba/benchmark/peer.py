"""GraphConvNet and GraphNet in PyTorch Geometric, as an optional peer to time beside ours."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import SimpleConv, global_mean_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

from ogbg_molpcba.batching.batcher import Batcher
from ogbg_molpcba.batching.graphs import Wiring
from ogbg_molpcba.batching.order import Shuffle
from ogbg_molpcba.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES, Dataset
from ogbg_molpcba.errors import UserError

_FIXED = {
    'activation': 'relu',
    'skip_connections': True,
    'layer_norm': True,
    'use_edge_model': True,
    'dtype': 'float32',
}


class _Update(nn.Module):
    """An MLP, and the LayerNorm that follows it."""

    def __init__(self, config: ConfigDict, inputs: int) -> None:
        super().__init__()
        width = config.latent_size
        self.norm, self.mlp = nn.LayerNorm(width, eps=1e-6), nn.Sequential()
        for size in [inputs * width] + [width] * (config.num_mlp_layers - 1):
            self.mlp.extend([nn.Linear(size, width), nn.ReLU(), nn.Dropout(config.dropout_rate)])

    def forward(self, *parts: Tensor) -> Tensor:
        return self.mlp(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))


class GraphConvNet(nn.Module):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        self.embed = nn.Linear(len(ATOM_CATEGORIES), config.latent_size)
        self.steps = nn.ModuleList(_Update(config, 1) for _ in range(config.message_passing_steps))
        self.convolve = SimpleConv()
        self.head = nn.Linear(config.latent_size, config.num_classes)

    def forward(self, graph: Any) -> Tensor:
        nodes, links = self.embed(graph.x), gcn_norm(graph.edge_index, num_nodes=len(graph.x))
        for update in self.steps:
            nodes = update.norm(self.convolve(update(nodes), *links) + nodes)
        return self.head(global_mean_pool(nodes, graph.batch, len(graph.y)))


class GraphNet(nn.Module):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        sizes = len(BOND_CATEGORIES), len(ATOM_CATEGORIES), 1
        self.embed = nn.ModuleList(nn.Linear(size, config.latent_size) for size in sizes)
        self.steps = nn.ModuleList(
            nn.ModuleList(_Update(config, inputs) for inputs in (4, 4, 3))
            for _ in range(config.message_passing_steps)
        )
        self.head = nn.Linear(config.latent_size, config.num_classes)

    def forward(self, graph: Any) -> Tensor:
        features = graph.edge_attr, graph.x, graph.x.new_ones(len(graph.y), 1)
        edges, nodes, graphs = (embed(x) for embed, x in zip(self.embed, features, strict=True))
        senders, receivers = graph.edge_index
        of_node, of_edge = graph.batch, graph.batch[senders]
        to_nodes = functools.partial(scatter, dim_size=len(nodes))
        to_graphs = functools.partial(scatter, dim_size=len(graphs))
        for on_edges, on_nodes, on_graphs in self.steps:
            messages = on_edges(edges, nodes[senders], nodes[receivers], graphs[of_edge])
            sums = to_nodes(messages, senders), to_nodes(messages, receivers)
            new = on_nodes(nodes, *sums, graphs[of_node])
            totals = on_graphs(to_graphs(new, of_node), to_graphs(messages, of_edge), graphs)
            edges, nodes = on_edges.norm(messages + edges), on_nodes.norm(new + nodes)
            graphs = on_graphs.norm(totals + graphs)
        return self.head(graphs)


def make_model(config: ConfigDict) -> nn.Module:
    if config.model == 'BondNet' or any(config[key] != value for key, value in _FIXED.items()):
        raise UserError(f'--peer has only GraphConvNet and GraphNet, with {_FIXED}.')
    return (GraphNet if config.model == 'GraphNet' else GraphConvNet)(config)


def make_train_step(
    config: ConfigDict, dataset: Dataset, steps: int, gpu: bool
) -> Callable[[], Any]:
    """Eager PyTorch with Adam. Its batches have no padding, and wait ready on the device."""
    device = 'cuda' if gpu else 'cpu'
    torch.set_float32_matmul_precision(
        'high' if config.matmul_precision == 'default' else 'highest'
    )
    model = make_model(config).to(device)
    optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, fused=True)
    shuffle = Shuffle(dataset.splits['train'], config.batch_size, config.seed)
    graphs = itertools.cycle(
        [_graph(config, dataset, shuffle.at(step + 1)).to(device) for step in range(steps)]
    )
    loss_of = (nn.MSELoss if dataset.regression else nn.BCEWithLogitsLoss)(reduction='none')

    def train_step() -> None:
        graph = next(graphs)
        known = ~graph.y.isnan()
        optimizer.zero_grad()
        ((loss_of(model(graph), graph.y.nan_to_num()) * known).sum() / known.sum()).backward()
        optimizer.step()
        if gpu:
            torch.cuda.synchronize()

    return train_step


def _graph(config: ConfigDict, dataset: Dataset, chosen: np.ndarray) -> Any:
    batcher = Batcher(Wiring.of(config), config.batch_size, num_devices=1, tile_nodes=None)
    tile = batcher.batch(dataset.molecules, chosen).graphs
    sizes, edges = tile.n_node[0, :-1], tile.n_edge[0, :-1].sum()
    return Data(
        x=torch.tensor(tile.nodes[0, : sizes.sum()]).float(),
        edge_index=torch.tensor(np.vstack([tile.senders, tile.receivers])[:, :edges]).long(),
        edge_attr=torch.tensor(tile.edges[0, :edges]).float(),
        y=torch.tensor(dataset.labels[chosen]),
        batch=torch.tensor(np.repeat(np.arange(len(sizes)), sizes)),
    )
