"""Trains a two-layer graph convolutional network (Kipf and Welling, 2017) on a citation graph.

python -m examples.gcn cora/cora.content

The graph is in the format of the LINQS group's Cora and CiteSeer. Each line of the .content file is
a paper's name, its features and its class, and each of the .cites file beside it two papers' names.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops.sparse import CsrMatrix

LABELS_PER_CLASS = 20


class Graph(NamedTuple):
    features: Tensor
    classes: Tensor
    edge_index: Tensor  # Each citation in both directions.


def fields_of(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def read_graph(content: Path) -> Graph:
    papers, citations = fields_of(content), fields_of(content.with_suffix(".cites"))
    if len({*map(len, papers)}) != 1 or len(papers[0]) < 3:
        raise ValueError(f"expected a name, as many features and a class in each line of {content}")
    if {*map(len, citations)} != {2}:
        raise ValueError(f"expected two names in each line of {content.with_suffix('.cites')}")
    nodes = {paper[0]: index for index, paper in enumerate(papers)}
    class_names = sorted({paper[-1] for paper in papers})
    features = torch.tensor([[*map(float, paper[1:-1])] for paper in papers])
    # CiteSeer cites papers that it does not list.
    pairs = [(nodes[a], nodes[b]) for a, b in citations if a != b and a in nodes and b in nodes]
    edges = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).t()
    return Graph(
        F.normalize(features, p=1),
        torch.tensor([class_names.index(paper[-1]) for paper in papers]),
        torch.cat([edges, edges.flip(0)], 1).unique(dim=1),
    )


def normalized_adjacency(edge_index: Tensor, nodes: int) -> CsrMatrix:
    """With a loop at each node, and each edge divided by the root of both of its ends' degrees."""
    loops = torch.arange(nodes, device=edge_index.device).expand(2, -1)
    edges = torch.cat([edge_index, loops], 1)
    weights = edges[1].bincount().rsqrt()[edges].prod(0)
    return CsrMatrix.from_edge_index(edges, weights, shape=(nodes, nodes))


class Gcn(torch.nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 16) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.nn.init.xavier_uniform_(torch.empty(shape))
            for shape in [(features, hidden), (hidden, classes)]
        )
        self.biases = torch.nn.ParameterList(map(torch.zeros, (hidden, classes)))

    def forward(self, x: Tensor, adjacency: CsrMatrix) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = F.dropout(x.relu() if layer else x, training=self.training)
            x = adjacency @ (x @ weight) + bias
        return x


def train(model: torch.nn.Module, graph: Graph, adjacency: object, epochs: int) -> float:
    """On the first papers of each class. Returns the accuracy on all others."""
    is_in_class = F.one_hot(graph.classes)
    is_labelled = (is_in_class.cumsum(0) * is_in_class).sum(1) <= LABELS_PER_CLASS
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimizer.zero_grad()
        logits = model(graph.features, adjacency)
        F.cross_entropy(logits[is_labelled], graph.classes[is_labelled]).backward()
        optimizer.step()
    with torch.no_grad():
        is_right = model.eval()(graph.features, adjacency).argmax(1) == graph.classes
    return float(is_right[~is_labelled].float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("content", type=Path, help="the graph's .content file")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        graph = Graph(*(each.to(device) for each in read_graph(arguments.content)))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    torch.manual_seed(arguments.seed)
    nodes, features = graph.features.shape
    adjacency = normalized_adjacency(graph.edge_index, nodes)
    model = Gcn(features, int(graph.classes.max()) + 1).to(device)
    print(f"{adjacency}: accuracy {train(model, graph, adjacency, arguments.epochs):.1%}")


if __name__ == "__main__":
    main()
