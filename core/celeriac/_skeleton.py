"""The files of a `python` model to start from, for a checkpoint that no runtime serves."""

_FILES = """\
# model.yaml
runtime: python
source: model.py:MyModel

# model.py
{imports}from celeriac import Model

SOURCE = {source!r}


class MyModel(Model):
{methods}"""

_TEXT_METHODS = """\
    def load(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE{revision})
        self.model = transformers.{architecture}.from_pretrained(SOURCE{revision})
        self.model.to(self.device)

    def predict(self, inputs, params):
        return [self.answer(text) for text in inputs]

    @torch.inference_mode()
    def answer(self, text):
        output = self.model(**self.tokenizer(text, return_tensors="pt").to(self.device))
        # Turn these tensors into the answer that your callers need.
        return {{name: value[0] for name, value in output.items() if torch.is_tensor(value)}}"""

_EMPTY_METHODS = """\
    def load(self):
        # Load SOURCE here with its own library, onto self.device.
        self.model = lambda input: input

    def predict(self, inputs, params):
        return [self.model(input) for input in inputs]"""


def skeleton(source: str, revision: str | None, text_architecture: str | None) -> str:
    """`text_architecture` is the model's class, if it is in transformers and reads only text."""
    if not (text_architecture and text_architecture.isidentifier()):
        return _FILES.format(imports="", source=source, methods=_EMPTY_METHODS)
    methods = _TEXT_METHODS.format(
        architecture=text_architecture, revision=f", revision={revision!r}" if revision else ""
    )
    imports = "import torch\nimport transformers\n"
    return _FILES.format(imports=imports, source=source, methods=methods)
