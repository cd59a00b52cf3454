"""Each client's training time with and without aimNet. Usage: python -m benchmarks.decoders FEDERATION.toml

The two models take turns step by step, so that a busy machine slows both alike.
"""

import sys
import time
from pathlib import Path
from statistics import median

from fedaim.data.dataset import load_dataset
from fedaim.features.batches import Batches
from fedaim.models.families import family_of, new_model, open_features, schedule_of
from fedaim.settings import derived
from fedaim.settings.file import load_federation
from fedaim.training.trainer import Trainer


def main(file: Path) -> None:
    federation = load_federation(file)
    for client in federation.clients:
        dataset, features = load_dataset(client), open_features(federation, [client])[client.name]
        facts, train = features.prepare(dataset), Batches.of(dataset, "train", features.cache)
        trainers = {}
        for arm, changes in {"baseline": family_of(client.entry).arms["baseline"].changes, "alone": {}}.items():
            plan = derived.alone(federation, client, changes)
            schedule = schedule_of(plan, client, len(train))
            trainers[arm] = Trainer(client.name, plan, new_model(plan, client, train, facts), train, schedule)
        steps, rounds = trainers["alone"].steps, {arm: trainer.round_steps(1) for arm, trainer in trainers.items()}
        seconds: dict[str, list[float]] = {arm: [] for arm in trainers}
        for _ in range(steps):
            for arm, losses in rounds.items():
                started = time.perf_counter()
                float(next(losses))
                seconds[arm].append(time.perf_counter() - started)
        total = steps * federation.rounds
        times = ", ".join(f"{arm} {total * median(each):.0f} s" for arm, each in seconds.items())
        print(f"{client.name}, {total} steps at the median of one round: {times}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
