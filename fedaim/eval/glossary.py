"""What each score and each arm of a comparison means, for a reader who is no specialist."""

# A title and a meaning.
ARMS = {
    "floor": ("No image", "Guessing from the question alone, by the commonest answer to similar training questions."),
    "downloaded": ("As downloaded", "The public pretrained model, with no training on any site's data."),
    "alone": ("Alone", "Each site trains by itself, on its own data."),
    "federated": ("Federated", "The sites train together, and their data stays at home."),
    "pooled": ("Pooled", "All the data is gathered in one place, which is what a federation avoids."),
}

SCORES = {
    "accuracy": "The share of test questions that the model answered as people did, from 0 to 100.",
    "yes/no": "Accuracy on the questions whose answer is yes or no.",
    "number": "Accuracy on the questions whose answer is a number.",
    "other": "Accuracy on the questions whose answer is neither yes, no nor a number.",
    "unanswerable": "Accuracy on the questions that the test file marks as impossible to answer from the image.",
    "CIDEr": "How closely captions agree with those that people wrote, with telling words counting most. It is no "
    "percentage: it runs from 0 to 1,000, and is high wherever captions repeat. Compare it on one test set only.",
    "BLEU": "The share of a caption's words (BLEU-1) and of its runs of up to four words (BLEU-4) that people also "
    "used, from 0 to 100.",
    "METEOR": "Agreement with people's words, allowing for word endings and synonyms, from 0 to 100.",
    "ROUGE-L": "How much of people's wording a caption has in the same order, from 0 to 100.",
    "SPICE": "Agreement with people on the objects, their properties and their relations, from 0 to 100.",
}


def explain(metrics: list[str]) -> dict[str, str]:
    names = {"BLEU" if metric.startswith("BLEU") else metric for metric in metrics}
    return {name: meaning for name, meaning in SCORES.items() if name in names}
