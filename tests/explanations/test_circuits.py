import warnings

import numpy as np
import pytest
import torch

import sortinterp as si
from sortinterp import rasp
from tests import outside
from tests.probes.zoo import IDS, ZOO, bare, close, hook_count, run_plainly


def wired_and_exercised(compiled, clean, corrupted):
    """From the weights: the edges whose target reads a dimension in which their source writes a difference."""
    module, reads, writes = compiled.model, {"logits": compiled.model.W_U}, {}
    first, second = (run_plainly(compiled, side)[1] for side in (clean, corrupted))
    for name, hook in [("embed", "hook_embed"), ("pos", "hook_pos_embed")]:
        writes[name] = first[hook] - second[hook]
    for layer, block in enumerate(module.blocks):
        reads[f"m{layer}"], writes[f"m{layer}"] = block.mlp.W_in, first["mlp_out", layer] - second["mlp_out", layer]
        for head in range(module.cfg.n_heads):
            writes[f"a{layer}.h{head}"] = (first["z", layer] - second["z", layer])[:, :, head] @ block.attn.W_O[head]
            reads |= {f"a{layer}.h{head}.{x}": getattr(block.attn, f"W_{x.upper()}")[head] for x in "qkv"}
    moved = {source: change.abs().amax(dim=(0, 1)) > 1e-3 for source, change in writes.items()}
    return {(source, target) for source in moved for target in reads if reads[target][moved[source]].any()}


@pytest.mark.parametrize(("name", "count"), [("sort", 9), ("reverse", 2), ("histogram", 4)])
def test_the_edges_that_the_compiler_wired_rank_above_every_other(name, count):
    decoy = rasp.Aggregate(rasp.Select(rasp.indices, rasp.indices, lambda key, query: key == query - 1), rasp.tokens)
    compiled = rasp.compile(getattr(rasp, name)(), range(4), 4, decoys=decoy.named("decoy"))
    pairs, unused = si.make_pairs(compiled, samples=16), compiled.operation("decoy")
    expected = wired_and_exercised(compiled, *pairs) - {("embed", f"a{unused.layer}.h{unused.head}.v")}
    circuit = si.find_circuit(compiled, pairs)
    assert set(zip(circuit.edges.source[:count], circuit.edges.target[:count], strict=True)) == expected
    assert circuit.edges.score[count - 1] > 0.05 > 1e-6 > abs(circuit.edges.score[count])
    point = circuit.curve.set_index("edges").loc[count]
    assert point.faithfulness == pytest.approx(1)
    assert point.faithfulness_null < 0.25
    assert len(circuit.top(0.999)) == count


def named(edges):
    return set(zip(edges.source, edges.target, strict=True))


@pytest.mark.filterwarnings("ignore:attribution's scores")
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_edges_whose_corruptions_cancel_stay_in_the_circuit(method, monkeypatch):
    """Each item attends to its equals. Corrupting both keys and queries leaves that pattern as it is."""
    monkeypatch.setattr("sortinterp.explanations.circuits._GROUPS", 4)
    equals = rasp.Select(rasp.tokens, rasp.tokens, lambda key, query: key == query)
    compiled = rasp.compile(rasp.Aggregate(equals, rasp.tokens), range(6), 3)
    circuit = si.find_circuit(compiled, [[0, 1, 2], [3, 5, 4]], [[1, 2, 0], [5, 4, 3]], method=method)
    wired = {("embed", f"a0.h0.{letter}") for letter in "qkv"} | {("a0.h0", "logits")}
    assert named(circuit.top()) == wired == named(circuit.edges[circuit.edges.needed])
    subtitle = si.views.circuit_diagram(circuit, edges=2).layout.title.subtitle.text
    assert "leave out 2 edges" in subtitle.replace("<br>", " ")


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_the_circuit_of_an_induction_model_holds_both_of_its_layers(method):
    task = si.SequenceTask(list, 6, 150, unique=True, autoregressive=True, bos=150, separator=151)
    sorter = si.Sorter.from_model(outside.gpt2("copy"), task=task)
    pairs = si.make_pairs(sorter, samples=4)
    paths = si.patch_path(sorter, pairs, metric="accuracy")
    breaking = named(paths[paths.value < 0.75])
    assert {("embed", "a0.h0.v"), ("a0.h0", "a1.h0.k")} < breaking
    assert named(si.find_circuit(sorter, pairs, method=method, steps=8).top()) == breaking


def keeping(model, kept):
    """Logits where each target's input is built anew as a sum: of this run's sources if kept, else the other run's."""
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = True
    theirs, ours = run_plainly(model, IDS[1])[1], {}

    def total(target, layer):
        parts = {"embed": ("hook_embed", ...), "pos": ("hook_pos_embed", ...)}
        for earlier, head in np.ndindex(layer, model.cfg.n_heads):
            parts[f"a{earlier}.h{head}"] = (f"blocks.{earlier}.attn.hook_result", np.s_[:, :, head])
        written = [(ours if (source, target) in kept else theirs)[name][at] for source, (name, at) in parts.items()]
        return sum(written) + model.b_O[:layer].sum(dim=0)

    def edit(value, hook):
        ours[hook.name] = value
        if hook.name.endswith("_input"):
            targets = [f"a{hook.layer()}.h{head}.{hook.name[-7]}" for head in range(model.cfg.n_heads)]
            return torch.stack([total(target, hook.layer()) for target in targets], dim=2)
        return total("logits", 2) if hook.name == "blocks.1.hook_resid_post" else None

    with torch.no_grad():
        return model.run_with_hooks(torch.tensor(IDS[0]), fwd_hooks=[(lambda name: True, edit)])


def test_the_curve_agrees_with_a_model_rebuilt_edge_by_edge():
    model = bare(d_mlp=None)
    circuit = si.find_circuit(model, *IDS, metric="squared_error", outputs=[4])
    clean, corrupted = (run_plainly(model, side)[0][:, 4] for side in IDS)
    close(circuit.effect, whole := (corrupted - clean).square().mean())
    ranked = list(zip(circuit.edges.source, circuit.edges.target, strict=True))
    assert circuit.curve.edges.iloc[-1] == len(ranked) == 42
    for point in circuit.curve.iloc[[0, 3, 8, 14, -1]].itertuples():
        close(point.faithfulness, 1 - (keeping(model, ranked[: point.edges])[:, 4] - clean).square().mean() / whole)


def test_the_null_is_seeded_and_blind_to_the_ranking():
    agent, *pairs = ZOO["agent"]()
    first, other_ranking, other_seed = (
        si.find_circuit(agent, *pairs, **each).curve.faithfulness_null
        for each in ({}, {"method": "attribution"}, {"seed": 1})
    )
    close(first, other_ranking)
    assert not np.allclose(first, other_seed)


@pytest.mark.filterwarnings("ignore:the clean and corrupted runs")
@pytest.mark.parametrize("kind", ["agent", "bos", "numerical", "grouped"])
def test_attribution_shares_out_the_whole_effect_and_leaves_the_model_as_it_was(kind):
    model, clean, corrupted = ZOO[kind]()
    circuit = si.find_circuit(model, clean, corrupted, method="attribution", steps=64)
    assert circuit.edges.score.sum() == pytest.approx(circuit.effect, rel=0.01)
    assert hook_count(model) == 0
    assert all(each.grad is None for each in getattr(model, "model", model).parameters())


def test_attribution_is_exact_where_the_metric_is_linear_in_the_edges(monkeypatch):
    model, scale = bare(n_layers=1, d_mlp=None), torch.tensor([1.0, -3.0])
    with torch.no_grad():
        model.blocks[0].attn.W_V.zero_()  # only the direct path is left

    def by_row(logits):
        return logits[:, 0, 0] * scale

    monkeypatch.setattr("sortinterp.probes.patching.paths.chunks", lambda n, *_: (slice(i, i + 1) for i in range(n)))
    with torch.inference_mode():
        circuit = si.find_circuit(model, *IDS, method="attribution", metric=by_row, steps=2)
    clean, corrupted = (by_row(run_plainly(model, side)[0]).mean() for side in IDS)
    assert circuit.edges.loc[0, ["source", "target"]].tolist() == ["embed", "logits"]
    close(circuit.edges.score[:2], [corrupted - clean, 0])


def test_attribution_warns_where_hard_attention_hides_the_gradient_and_not_on_a_trained_agent():
    with pytest.warns(UserWarning, match="should add up to the whole effect"):
        si.find_circuit(rasp.compile(rasp.histogram(), range(6), 5), method="attribution")
    with warnings.catch_warnings(action="error"):
        exact, quick = (si.find_circuit(si.load("agent-wide"), method=each) for each in ("exact", "attribution"))
    assert exact.top().target.tolist() == quick.top().target.tolist() == ["a0.h0.k", "logits", "a0.h0.v"]
    assert "The top 3 of 9 edges" in repr(exact)
    assert exact.to_frame().equals(exact.edges)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "atribution"}, "Did you mean 'attribution'"),
        ({"steps": 10**9}, "steps must be"),
        ({"clean": [1, 0, 2, 3], "corrupted": [1, 0, 2, 3]}, "no difference for a circuit to explain"),
        ({"method": "attribution", "metric": "accuracy"}, "no gradient"),
        ({"method": "attribution", "metric": lambda logits: logits[:, 0, 0].numpy()}, "needs the metric's gradient"),
        ({"method": "attribution", "metric": lambda logits: logits[:, 0, 0].detach()}, "needs the metric's gradient"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        si.find_circuit(si.reference_agent(4), **{"clean": [1, 0, 2, 3], "corrupted": [0, 1, 3, 2]} | arguments)


def test_the_views_show_the_circuits_own_numbers_and_keep_names_as_text():
    compiled = rasp.compile(rasp.histogram().named("<b>n"), range(4), 4)
    circuit = si.find_circuit(compiled)
    diagram = si.views.circuit_diagram(circuit)
    assert ", baseline " in diagram.layout.title.subtitle.text
    places = {each.text.split("<br>")[0][3:-4]: (each.x, each.y) for each in diagram.layout.annotations}
    assert set(places) == {"embed", "a0.h0", "m0", "logits"}
    assert "<b>m0</b><br>&lt;b&gt;n" in [each.text for each in diagram.layout.annotations]
    for line, edge in zip(diagram.data, circuit.top(0.99).itertuples(), strict=False):
        close(
            [line.x[0], line.y[0], line.x[-1], line.y[-1]],
            [*places[edge.source], *places[edge.target[:5] if "." in edge.target else edge.target]],
        )
    assert diagram.data[0].line.width > diagram.data[3].line.width
    top, null = si.views.faithfulness(circuit).data
    close([top.y, null.y], circuit.curve[["faithfulness", "faithfulness_null"]].T)
    cells = si.views.path_patching(si.patch_path(compiled, reduce=None)).data[0].z
    close(np.sort(cells[cells > 1e-6]), np.sort(circuit.edges.score[:4]))
    with pytest.raises(TypeError, match="find_circuit"):
        si.views.circuit_diagram(circuit.edges)
