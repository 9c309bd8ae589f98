"""Where does a sentiment classifier hold sentiment, and does it use it? One call on a CSV of your own.

The same from the command line:
    shapeprobe audit --model distilbert/distilbert-base-uncased-finetuned-sst-2-english \
        --data reviews.csv --concept positive --pool first --out out/sentiment
"""

import shapeprobe as sp
from shapeprobe.toolkit import feature_sentences

feature_sentences(120).to_csv("reviews.csv", sep=";", index=False)
model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
findings = sp.audit(model, "reviews.csv", concepts="positive", sites="block4", pool="first")
findings.save("out/sentiment")
findings.show()
