import pytest
import tiny
import torch
from peft import get_peft_model
from torch.testing import assert_close

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.backbone.encoder import compile_layers


@pytest.mark.parametrize(
    ("family", "settings"), [("xls-r", {}), ("w2v-bert", {"prompts": "none", "head": "none", "memory": True})]
)
def test_all_layers_share_one_compiled_graph(family, settings):
    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    model, graphs = get_peft_model(tiny.create_backbone(family), RFPromptConfig(**settings)).eval(), []
    if model.layer.memory is not None:
        model.layer.memory.weight.normal_()
    torch.compiler.reset()
    with torch.no_grad():
        expected = model(tiny.create_inputs(family)).logits
        compile_layers(model.layer.base_layer, backend=record_graph, fullgraph=True)
        assert_close(model(tiny.create_inputs(family)).logits, expected)
    # The first layer's input may have other strides than a layer's output.
    assert 1 <= len(graphs) <= 2
