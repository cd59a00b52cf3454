"""What each score and each arm of a comparison means, for a reader who is no specialist."""

from fedaim.eval.task import task_of
from fedaim.settings.catalog import TASKS

# A title and a meaning.
ARMS = {
    "floor": ("No image", "The best that can be said without looking at the image."),
    "downloaded": ("As downloaded", "The public pretrained model, with no training on any site's data."),
    "alone": ("Alone", "Each site trains by itself, on its own data."),
    "federated": ("Federated", "The sites train together, and their data stays at home."),
    "pooled": ("Pooled", "All the data is gathered in one place, which is what a federation avoids."),
}


def explain(metrics: list[str]) -> dict[str, str]:
    names = {"BLEU" if metric.startswith("BLEU") else metric for metric in metrics}
    tasks = (task_of(name) for name, entry in TASKS.items() if not set(entry.metrics).isdisjoint(metrics))
    return {name: meaning for task in tasks for name, meaning in task.meanings.items() if name in names}
