"""Definitions of the terms that report pages show as tooltips."""

GLOSSARY = {
    "site": "A place in the network where activations are read, such as a block's output.",
    "concept": "A column of labels: two classes, several, or a number.",
    "shape": "How a concept can be read from a site. The verdict is the simplest shape that reads as well as any.",
    "absent": "No probe finds the concept with this many rows. That does not show that it is not there.",
    "linear": "A direction reads the concept as well as any other reader does.",
    "band": "An interval on one axis: one class lies between the two halves of the other.",
    "shell": "A radius in two or more dimensions: one class lies inside a ring or a sphere of the other.",
    "gated": "A direction whose sign or orientation depends on a context, as in an XOR.",
    "angular": "An angle on a circle: alternating arcs, or classes in cyclic order.",
    "polytope": "The inside of a few flat faces.",
    "nonlinear": "An MLP reads the concept, and no named shape reads it as well.",
    "geometry": "How the concept's values lie, whatever can be read from them: on a line, a loop, a helix or a tree.",
    "dimensions": "How many directions of the site the shape needs.",
    "context": "Another column that may change how the concept is held.",
    "confound": "A variable that is correlated with the label and accounts for the probe's score: with that correlation"
    " reversed, the probe is not shown to beat its baseline.",
    "adjusted score": "The probe's score on test rows if the variable were independent of the label.",
    "own score": "The score of predicting the label from the variable alone, with no activations.",
    "linear probe": "Logistic regression on the activations, or ridge regression for a number.",
    "MLP probe": "A small neural network fitted on the activations. It can read shapes that have no name.",
    "best reader": "The score of whichever reader had the least validation loss, or of the verdict or the linear probe"
    " if that is higher.",
    "baseline": "The score of a reader that ignores the activations.",
    "balanced accuracy": "The share of each class that is read rightly, averaged over the classes."
    " A rare class counts as much as a common one.",
    "R²": "The share of a number's variance that is predicted: 1 is perfect, and 0 is no better than its mean.",
    "AUROC": "The chance that a row of one class scores above a row of the other. 0.5 is chance, and 1 is perfect.",
    "recall": "Of the rows that should be flagged, the share that are.",
    "false positives": "Of the harmless rows, the share that are flagged.",
    "test rows": "Rows kept out of every fit and every choice, and scored once.",
    "validation rows": "Rows kept out of each fit, on which the shape, its settings and the best site are chosen.",
    "validation loss": "The reader's log loss, or squared error, on the rows that choose the verdict. Lower is better.",
    "95% interval": "The range of scores that the test rows leave plausible. A group of related rows counts once.",
    "misread": "Read as another class than its label. A number is misread if it is off by more than half the label's"
    " standard deviation.",
    "slice": "The rows that share one value of another column.",
    "cosine": "Of the angle between two probes' directions: 1 is the same direction, and −1 the opposite.",
    "transfer": "The score in one slice of a probe that was fitted in another.",
    "relabelled": "A linear probe's score on the label XOR the context. If that is high, the concept is a true XOR.",
    "fold": "One threshold's score on the slices' shared axis, before and after multiplying by the context's sign.",
    "whole site": "Every activation of the site is replaced by those of a row with another label. This is the share of"
    " the gap between the two rows' outputs that closes.",
    "interchange": "Only a fitted subspace is copied from a row with another label."
    " Its effect is a share of the whole site's.",
    "rank": "How many dimensions the interchange copies.",
    "random subspace": "The control for the interchange: a subspace of the same rank, drawn at random.",
    "edit": "The smallest change that makes a shape read the other label. Its effect on the output is a share of the"
    " whole site's.",
    "random edit": "The control for the edit: a change of the same size in a random direction.",
    "others kept": "For the other output that changes most, the share of its answers that stay the same.",
    "divergence": "How far the other outputs move, as a KL divergence in nats. 0 is not at all.",
    "distance from real rows": "From an edited row to the nearest real one, where an unedited row scores 1."
    " Far above 1, the network is fed something that it never sees.",
    "shuffled labels": "The linear probe's score with the labels shuffled, which owes nothing to the concept.",
    "selectivity": "The linear probe's score, less its score on shuffled labels.",
    "bag of words": "A linear model's score on which words the text holds, with no network.",
    "untrained model": "The linear probe's score on a copy of the network with random weights.",
    "level": "One of the few values that a discovered variable takes. Levels are numbered from 0 along its coordinate.",
    "clarity": "How empty the valley between two levels is, on the half of the rows that did not place it: 1 is"
    " empty, and 0 is as full as the lower peak beside it.",
    "telling words": "Words that are far commoner at this level than at the others.",
    "match": "The column that a variable goes with best. It is chosen on half of the rows and scored on the others.",
    "agreement": "The share of rows on which a column and a variable agree, whichever class is called which.",
    "effect": "How far the output moves when the variable is set to another level, as a share of how far it moves when"
    " the whole site is replaced.",
}
_CASEFOLDED_GLOSSARY = {term.casefold(): meaning for term, meaning in GLOSSARY.items()}


def get_definition(term: object) -> str | None:
    return _CASEFOLDED_GLOSSARY.get(str(term).casefold())
