"""GPTQ on SmolLM2, which is downloaded. Run with `pytest -m peers -s`."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import layoutalg as la
from tests.layoutalg.checkpoints.test_peers import MODEL, measured, quantized

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
TESTED = " ".join(topics[name] for name in ("specialnames", "compound"))
V_PROJ = "model.layers.0.self_attn.v_proj.weight"


def runs_of_words(text):
    words = text.split()
    return {tuple(words[i : i + 8]) for i in range(max(len(words) - 7, 1))}


def calibration_text():
    """The language reference's paragraphs that share no eight words in a row with the test text."""
    tested = runs_of_words(TESTED)
    others = (text for name, text in topics.items() if name not in ("specialnames", "compound"))
    paragraphs = dict.fromkeys(p for text in others for p in text.split("\n\n") if p not in TESTED)
    return " ".join(" ".join(p for p in paragraphs if not runs_of_words(p) & tested).split())


def test_gptq_keeps_smollm2s_perplexity(tmp_path):
    (text := tmp_path / "text.txt").write_text(calibration_text(), "utf-8")
    folder = quantized(tmp_path / "gptq", "--method", "gptq", "--calibration", str(text))
    answer, perplexity = measured(folder)

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
    unseen = AutoTokenizer.from_pretrained(MODEL)(" ".join(TESTED.split()))["input_ids"][:8192]
    x = model.layers[0].input_layernorm(model.embed_tokens(torch.tensor(unseen))).detach().numpy()
    w = la.load(MODEL)[V_PROJ].astype(np.float32)
    gptq, search = (
        np.linalg.norm(x @ (q.dequantize() - w).T) / np.linalg.norm(x @ w.T)
        for q in (la.load(folder)[V_PROJ], la.quantize(w, method="search"))
    )
    print(
        f"perplexity {perplexity:.2f}; {answer!r}; v_proj error {gptq:.4f}, search's {search:.4f}"
    )
    assert "Paris" in answer
    assert perplexity <= 14.6
    assert gptq < 0.55 * search
