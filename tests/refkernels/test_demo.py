from refkernels import demo


def test_any_failed_download_gives_a_random_weight_and_no_nvrtc_a_hint(monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("403 from the proxy")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr(demo, "has_gpu", lambda: False)
    monkeypatch.setattr(demo, "can_compile", lambda: False)
    demo.run(None, None, 1)
    printed = capsys.readouterr().out
    assert "so the weight is random" in printed
    assert "interleaved" in printed
    assert "pip install '.[emulator]'" in printed
