import functools
import itertools

import jax
import numpy as np
import pytest

from ogbg_molpcba import default_config
from ogbg_molpcba.batching.batcher import Batcher
from ogbg_molpcba.batching.graphs import Source, Wiring, build_batch
from ogbg_molpcba.batching.order import Shuffle, ahead
from ogbg_molpcba.data.features import featurise
from ogbg_molpcba.data.sources import load_dataset
from ogbg_molpcba.executor import Executor
from ogbg_molpcba.training import feed
from tests.ogbg_molpcba.support import SMILES, shared_data


@pytest.mark.parametrize('wiring', [Wiring(*x) for x in itertools.product([True, False], repeat=3)])
def test_edges_are_the_flax_examples_with_the_virtual_node_in_its_own_molecule(wiring):
    molecules = featurise(['CC', 'C=CO']).molecules
    tile = build_batch(Source.of(molecules), np.array([[0, 1, -1]]), wiring, (16, 32)).graphs

    first = 2 + wiring.virtual_node
    edges = [(first, first + 1, 1), (first + 1, first + 2, 0)]  # sender, receiver, bond type
    edges += [(first + atom, first + 3, 0) for atom in range(3)] * wiring.virtual_node
    edges += [(end, begin, kind) for begin, end, kind in edges] * wiring.undirected
    edges += [(first + i, first + i, 0) for i in range(3 + wiring.virtual_node)] * wiring.self_loops
    start, stop = np.cumsum(tile.n_edge[0])[:2]
    found = zip(tile.senders[0], tile.receivers[0], tile.edges[0, :, 0], strict=True)
    assert list(found)[start:stop] == edges
    assert (tile.n_node.sum(), tile.n_edge.sum()) == (16, 32)
    np.testing.assert_array_equal(tile.nodes[0, first : first + 3], molecules.atoms[2:])
    assert not tile.nodes[0, first + 3 :].any()
    assert {*tile.senders[0, stop:], *tile.receivers[0, stop:]} == {16}


@pytest.mark.parametrize('model', ['GraphNet', 'BondNet'])
def test_a_device_builds_the_batches_that_the_host_does(model, short_run, monkeypatch):
    config = short_run(model=model, add_virtual_node=model == 'GraphNet')
    dataset, found = load_dataset(config), []
    for platforms in [(), (jax.default_backend(),)]:
        monkeypatch.setattr(feed, 'BUILDING_PLATFORMS', platforms)
        found.append(list(feed.Feed(Executor(config), dataset, dataset.labels).batches([1, 9])))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), *found)


def fitted(molecules, batch_size, num_devices, tile_nodes=100):
    wiring = Wiring(True, True, True)
    sizes = wiring.sizes(molecules.num_atoms, molecules.num_bonds)
    return Batcher(wiring, batch_size, num_devices, tile_nodes, sizes)


@pytest.mark.parametrize(('batch_size', 'num_devices'), [(1, 1), (2, 8), (31, 3), (100, 2)])
def test_every_molecule_is_in_its_batch_once_and_whole(batch_size, num_devices):
    molecules = featurise(['C' * 2000, 'C', *SMILES]).molecules
    labels = np.arange(len(molecules), dtype=np.float32)[:, None]
    batch = fitted(molecules, batch_size, num_devices).batch(
        molecules, np.arange(batch_size), labels
    )
    real = batch.molecule >= 0
    assert len(batch.molecule) % num_devices == 0
    assert sorted(batch.molecule[real]) == list(range(batch_size))
    np.testing.assert_array_equal(
        batch.graphs.n_node[real], molecules.num_atoms[batch.molecule[real]] + 1
    )
    np.testing.assert_array_equal(batch.labels[..., 0], np.where(real, batch.molecule, np.nan))


@pytest.mark.parametrize('batch_size', [2, 32])
def test_only_batches_with_a_giant_leave_the_three_shapes(batch_size):
    molecules = featurise(['C' * 900, *SMILES * 3]).molecules
    batcher, shuffle = fitted(molecules, batch_size, 2), Shuffle(np.arange(337), batch_size, 0)
    shapes = {True: set(), False: set()}
    for step in range(1, 400):
        graphs = batcher.batch(molecules, shuffle.at(step)).graphs
        shapes[0 in shuffle.at(step)].add(graphs.nodes.shape + graphs.edges.shape)
    assert len(shapes[False]) <= 3
    assert 1 <= len(shapes[True]) <= 2
    assert max(shape[1] for shape in shapes[False]) < 200


@pytest.mark.parametrize('num_devices', [1, 2])
@pytest.mark.parametrize('fused', [True, False])
@pytest.mark.parametrize('virtual_node', [True, False])
def test_padding_and_shapes_on_real_molecules(fused, virtual_node, num_devices, two_devices):
    config = default_config(
        dataset=shared_data('ogbg_molhiv'), fused=fused, add_virtual_node=virtual_node
    )
    dataset = load_dataset(config)
    train = dataset.splits['train']
    batcher = Executor(config, two_devices[:num_devices]).batcher(dataset.molecules, train)
    shuffle = Shuffle(train, 256, seed=1)
    tiles = [batcher.batch(dataset.molecules, shuffle.at(step)).graphs for step in range(1, 130)]
    assert len({x.nodes.shape + x.edges.shape for x in tiles}) <= 3
    for counts in (np.array([x.n_node for x in tiles]), np.array([x.n_edge for x in tiles])):
        assert counts[..., -1].sum() / counts.sum() < 0.1


@pytest.mark.parametrize('batch_size', [7, 250])
def test_each_epoch_is_a_new_full_shuffle_that_the_seed_decides(batch_size):
    def stream(seed):
        shuffle = Shuffle(np.arange(100, 200), batch_size, seed)
        return np.stack([shuffle.at(step) for step in range(1, 51)]).ravel()[:300].reshape(3, 100)

    epochs = stream(0)
    assert all(sorted(epoch) == list(range(100, 200)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in [*epochs, *stream(1)]}) == 6
    np.testing.assert_array_equal(stream(0), epochs)


def test_working_ahead_keeps_the_order_and_passes_errors_on():
    assert list(ahead(str, range(20))) == [*map(str, range(20))]
    with pytest.raises(ZeroDivisionError):
        list(ahead(lambda x: 1 / x, [2, 1, 0]))
