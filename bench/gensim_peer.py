"""gensim's side of analogy.py. It runs in its own environment, as gensim has no wheel for Python 3.14.

python bench/gensim_peer.py QUESTIONS VECTOR_FILE...
"""

import json
import sys
import time

from gensim.models import KeyedVectors

questions, *paths = sys.argv[1:]
load_seconds = {}
for path in paths:
    started = time.perf_counter()
    vectors = KeyedVectors.load_word2vec_format(path, binary=path.endswith(".bin"))
    load_seconds[path] = time.perf_counter() - started
started = time.perf_counter()
accuracy, _ = vectors.evaluate_word_analogies(questions)
print(json.dumps({"load_seconds": load_seconds, "score_seconds": time.perf_counter() - started, "accuracy": accuracy}))
