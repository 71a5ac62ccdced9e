"""Shows the `>>>` examples of the docstrings as code in the manual. Markdown would quote them."""

import re

import griffe


class FenceExamples(griffe.Extension):
    def on_object(self, *, obj, **_):
        if obj.docstring:
            paragraph = r"(?m)^>>>.*(\n.+)*"
            obj.docstring.value = re.sub(paragraph, r"```pycon\n\g<0>\n```", obj.docstring.value)
