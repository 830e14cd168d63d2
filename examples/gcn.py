"""Trains a two-layer graph convolutional network (Kipf and Welling, 2017) on a citation graph.

python -m examples.gcn cora/cora.content

The graph is in the format of the LINQS group's Cora and CiteSeer. Each line of the .content file is
a paper's name, its features and its class, and each of the .cites file beside it two papers' names.
"""

import argparse
import codecs
from collections import Counter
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
    """The words of each line, without blank lines and # comments."""
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell saves.
    try:
        lines = data.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"expected {path} to be text in UTF-8 or UTF-16") from None
    return [words for words in map(str.split, lines) if words and not words[0].startswith("#")]


def read_graph(content: Path) -> Graph:
    cites = content.with_suffix(".cites")
    papers, citations = fields_of(content), fields_of(cites)
    if len({*map(len, papers)}) != 1 or len(papers[0]) < 3:
        raise ValueError(f"expected a name, as many features and a class in each line of {content}")
    if {*map(len, citations)} != {2}:
        raise ValueError(f"expected two names in each line of {cites}")
    name, count = Counter(paper[0] for paper in papers).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{content} lists the paper {name} twice")
    class_sizes = Counter(paper[-1] for paper in papers)
    if max(class_sizes.values()) <= LABELS_PER_CLASS:
        raise ValueError(f"no class has over {LABELS_PER_CLASS} papers, so none is left to test on")
    nodes = {paper[0]: index for index, paper in enumerate(papers)}
    class_names = sorted(class_sizes)
    features = torch.tensor([[*map(float, paper[1:-1])] for paper in papers])
    if not features.isfinite().all():
        raise ValueError(f"expected finite features in {content}")
    # CiteSeer cites papers that it does not list.
    pairs = [(nodes[a], nodes[b]) for a, b in citations if a != b and a in nodes and b in nodes]
    if not pairs:
        raise ValueError(f"no line of {cites} names two papers of {content}")
    edges = torch.tensor(pairs).t()
    return Graph(
        F.normalize(features, p=1),
        torch.tensor([class_names.index(paper[-1]) for paper in papers]),
        torch.cat([edges, edges.flip(0)], 1).unique(dim=1),
    )


def normalized_adjacency(edge_index: Tensor, nodes: int) -> CsrMatrix:
    """GCN's D^-1/2 (A + I) D^-1/2, where D holds the degrees of A + I."""
    loops = torch.arange(nodes, device=edge_index.device).expand(2, -1)
    edges = torch.cat([edge_index, loops], 1)
    weights = edges[1].bincount().rsqrt()[edges].prod(0)
    adjacency = CsrMatrix.from_edge_index(edges, weights, shape=(nodes, nodes))
    return adjacency.prepare(transpose=True)  # For the backward pass.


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
    """Trains on the first papers of each class, and returns the accuracy on all others."""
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
