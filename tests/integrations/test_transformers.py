"""Real transformers models on the pack's kernel, against their own SDPA."""

import pytest
import torch

from support.hard_inputs import relative_error

pytestmark = pytest.mark.slow


@pytest.fixture
def set_backend():
    from attention_pack.integrations.transformers import set_backend

    return set_backend


@torch.no_grad()
def test_a_trained_model_gives_the_same_answer_on_a_padded_batch(set_backend, tap, device):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, attn_implementation="sdpa").to(device)
    texts = ["A cat.", "The quick brown fox jumps over the lazy dog, twice."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt").to(device)
    expected = model(**batch).last_hidden_state
    assert relative_error(model(batch["input_ids"]).last_hidden_state, expected) > 0.1  # So the mask matters.
    launches = tap("fa2_triton")
    set_backend(model, "fa2_triton", strict=True)
    assert relative_error(model(**batch).last_hidden_state, expected) < 0.003
    assert len(launches.calls) == 6


@pytest.mark.parametrize("padding", [0, 3])
@torch.no_grad()
def test_a_decoder_with_grouped_heads_stays_causal_through_its_cache(set_backend, padding, tap, device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes))
    model, tokens = model.to(device).eval(), torch.randint(3, 50, (1, 9), device=device)
    mask = (torch.arange(9, device=device) >= padding).long()[None]

    def logits():
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(tokens, attention_mask=mask, **options).logits)

    expected, launches = logits(), tap("fa2_triton")
    set_backend(model, "fa2_triton", strict=True)
    assert relative_error(logits(), expected) < 0.005
    model.set_attn_implementation("sdpa")
    assert torch.equal(logits(), expected)
    assert len(launches.calls) == 4


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_nan_from_attention_never_reaches_the_caller_or_the_cache(set_backend, use_cache, tap, device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.2, **sizes)).to(device).eval()
    tokens = torch.randint(3, 50, (1, 9), device=device)

    def logits():
        options = {"max_new_tokens": 5, "eos_token_id": -1, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(tokens, use_cache=use_cache, **options).logits)

    expected = logits()
    launches = tap("sdpa_math", lambda out, tile: out * torch.nan if len(launches.calls) > 5 else out)
    set_backend(model, "sdpa_math")
    assert relative_error(logits(), expected) < 0.005
    assert len(launches.calls) > 5


def test_a_wrong_name_or_object_is_refused(set_backend):
    with pytest.raises(ValueError, match="Did you mean 'sage_triton'"):
        set_backend(None, "sage-triton")
    with pytest.raises(ValueError, match="not a transformers model"):
        set_backend(torch.nn.Linear(1, 1))
