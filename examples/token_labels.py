"""Which layers of BERT know that a token is part of a country's name? Labels are character spans."""

import shapeprobe as sp
from shapeprobe.toolkit import country_sentences

texts = country_sentences(200)["text"]
spans = [[{"start": text.index(" in ") + 4, "end": len(text) - 1, "label": "country"}] for text in texts]
data = {"text": texts, "entity": spans}
findings = sp.audit("google-bert/bert-base-cased", data, pool="tokens", sites=["embed", "block3"])
findings.save("out/tokens")
findings.show()
