import doctest
from pathlib import Path


def test_the_manuals_kernel_launches_with_cupy(gpu):
    text = (Path(__file__).parents[2] / "docs" / "your-own-kernel.md").read_text()
    checked, launch = text.split("## 4.")
    examples = doctest.DocTestParser().get_examples(checked.replace("\n```", "\n\n```"))
    names = {}
    exec("".join(example.source for example in examples if not example.exc_msg), names)
    exec(launch.split("```python")[1].split("```")[0], names)
    gpu.assert_close(names["y"].get(), names["q"].dequantize() @ names["x"], 512)
